/* The optimizers' steps in float64. See steps.h. */
#define REAL_BYTES 8
#include "steps.h"

OPH_EXPORT int step(int rule, const double *weight, const double *grad, double *out, double *first,
                    double *second, const int64_t *rows, int64_t size, int64_t width, double lr,
                    double wd, double rescale, double clip, double epsilon, double kept,
                    double second_kept, double weight_clip) {
    return run_step((Step){rule, weight, grad, out, first, second, rows, size, width, lr, wd,
                           rescale, clip, epsilon, kept, second_kept, weight_clip});
}
