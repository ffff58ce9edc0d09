/* LeakyReLU in float64. See leaky_relu.h. */
#define REAL_BYTES 8
#include "leaky_relu.h"

OPH_EXPORT int leak(const double *data, const double *values, const double *slopes, double *out,
                    int64_t size, int64_t count, int64_t run) {
    return run_leak((Leak){data, values, slopes, out, size, count, run});
}

OPH_EXPORT int slope_sums(const double *grad, const double *data, double *out, int64_t planes,
                          int64_t run) {
    return run_slope_sums((SlopeSums){grad, data, out, planes, run});
}

OPH_EXPORT int curve(const double *data, const double *grad, double *out, int64_t size, int is_gelu,
                     double up, double down) {
    return run_curve((Curve){data, grad, out, size, is_gelu, up, down});
}
