/* Elementwise programs in float64. See blocks.h. */
#define REAL_BYTES 8
#include "blocks.h"

OPH_EXPORT int run(const int64_t *program, double field, double other_field, double *out,
                   const double *a, const double *b, const double *c, const double *d,
                   const double *e, const double *f, const double *g, const double *h) {
    return run_blocks(
        (Job){(const Program *)program, out, {a, b, c, d, e, f, g, h}, {field, other_field}});
}
