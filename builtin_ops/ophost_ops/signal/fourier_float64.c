/* The transforms of fourier_rows.h in float64. */
typedef double real;
#define REAL_BYTES 8

#include "fourier_rows.h"

OPH_EXPORT int transform(const double *in, double *out, int64_t rows, int64_t length,
                         int64_t is_inverse, const double *roots, const int32_t *radices,
                         const int32_t *places) {
    return transform_rows(
        (job){in, out, rows, length, is_inverse, (const root *)roots, radices, places});
}
