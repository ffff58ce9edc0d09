/* The transforms of fourier_rows.h in float32. */
typedef float real;
#define REAL_BYTES 4

#include "fourier_rows.h"

OPH_EXPORT int transform(const float *in, float *out, int64_t rows, int64_t length,
                         int64_t is_inverse, const float *roots, const int32_t *radices,
                         const int32_t *places) {
    return transform_rows(
        (job){in, out, rows, length, is_inverse, (const root *)roots, radices, places});
}
