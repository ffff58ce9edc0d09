/* The softmax in float64. See softmax_tasks.h. */
#define REAL_BYTES 8
#include "softmax_tasks.h"

OPH_EXPORT int softmax(const double *source, const double *output, double *result,
                       const int64_t *lengths, int64_t outer, int64_t classes, int64_t inner,
                       double scale, int is_log) {
    return run_softmax(
        (Job){source, output, result, lengths, outer, classes, inner, scale, is_log});
}
