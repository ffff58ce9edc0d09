/* The softmax in float32. See softmax_tasks.h. */
#define REAL_BYTES 4
#include "softmax_tasks.h"

OPH_EXPORT int softmax(const float *source, const float *output, float *result,
                       const int64_t *lengths, int64_t outer, int64_t classes, int64_t inner,
                       double scale, int is_log) {
    return run_softmax(
        (Job){source, output, result, lengths, outer, classes, inner, scale, is_log});
}
