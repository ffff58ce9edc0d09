/* The functions of ctc_lattice.h in float64. */
#include <stdint.h>

typedef double real;
typedef uint64_t real_bits;
enum { FRACTION_BITS = 52, EXPONENT_BIAS = 1023, EXP_DEGREE = 13 };

#include "ctc_lattice.h"

OPH_EXPORT int losses(const double *data, const int64_t *labels, const int64_t *lengths,
                      double *loss, double *slopes, int64_t frames, int64_t samples,
                      int64_t letters, int64_t width, int64_t blank) {
    return compute_losses(
        (batch){data, labels, lengths, loss, slopes, frames, samples, letters, width, blank});
}

OPH_EXPORT int gradient(const double *slopes, const double *grad, double *out, int64_t frames,
                        int64_t samples, int64_t letters) {
    return weigh_slopes((weighing){slopes, grad, out, frames, samples, letters});
}
