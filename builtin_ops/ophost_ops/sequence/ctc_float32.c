/* The functions of ctc_lattice.h in float32. */
#include <stdint.h>

typedef float real;
typedef uint32_t real_bits;
enum { FRACTION_BITS = 23, EXPONENT_BIAS = 127, EXP_DEGREE = 7 };

#include "ctc_lattice.h"

OPH_EXPORT int losses(const float *data, const int64_t *labels, const int64_t *lengths,
                      float *loss, float *slopes, int64_t frames, int64_t samples,
                      int64_t letters, int64_t width, int64_t blank) {
    return compute_losses(
        (batch){data, labels, lengths, loss, slopes, frames, samples, letters, width, blank});
}

OPH_EXPORT int gradient(const float *slopes, const float *grad, float *out, int64_t frames,
                        int64_t samples, int64_t letters) {
    return weigh_slopes((weighing){slopes, grad, out, frames, samples, letters});
}
