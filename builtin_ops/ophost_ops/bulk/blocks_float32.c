/* Elementwise programs in float32. See blocks.h. */
#define REAL_BYTES 4
#include "blocks.h"

OPH_EXPORT int run(const int64_t *program, double field, double other_field, float *out,
                   const float *a, const float *b, const float *c, const float *d,
                   const float *e, const float *f, const float *g, const float *h) {
    return run_blocks(
        (Job){(const Program *)program, out, {a, b, c, d, e, f, g, h}, {field, other_field}});
}
