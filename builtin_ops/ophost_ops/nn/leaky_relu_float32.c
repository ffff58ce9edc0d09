/* LeakyReLU in float32. See leaky_relu.h. */
#define REAL_BYTES 4
#include "leaky_relu.h"

OPH_EXPORT int leak(const float *data, const float *values, const float *slopes, float *out,
                    int64_t size, int64_t count, int64_t run) {
    return run_leak((Leak){data, values, slopes, out, size, count, run});
}

OPH_EXPORT int slope_sums(const float *grad, const float *data, double *out, int64_t planes,
                          int64_t run) {
    return run_slope_sums((SlopeSums){grad, data, out, planes, run});
}

OPH_EXPORT int curve(const float *data, const float *grad, float *out, int64_t size, int is_gelu,
                     double up, double down) {
    return run_curve((Curve){data, grad, out, size, is_gelu, up, down});
}
