/* The optimizers' steps in float32. See steps.h. */
#define REAL_BYTES 4
#include "steps.h"

OPH_EXPORT int step(int rule, const float *weight, const float *grad, float *out, float *first,
                    float *second, const int64_t *rows, int64_t size, int64_t width, double lr,
                    double wd, double rescale, double clip, double epsilon, double kept,
                    double second_kept, double weight_clip) {
    return run_step((Step){rule, weight, grad, out, first, second, rows, size, width, lr, wd,
                           rescale, clip, epsilon, kept, second_kept, weight_clip});
}
