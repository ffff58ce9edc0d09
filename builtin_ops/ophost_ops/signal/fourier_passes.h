/* A complex Fourier transform in each lane, by decimation in frequency. It works in place, which
 * halves the cache that it needs, and leaves the frequencies in digit-reversed order. */
#include "fourier_lanes.h"

enum {
    LARGEST_RADIX = 127,  /* as in fourier.py */
    CACHED_BYTES = 16384, /* a block of this size stays in L1 through all its passes */
};

/* A power of exp(-2 pi i / n). */
typedef struct {
    real re, im;
} root;

OPH_INLINE cvector plus(cvector a, cvector b) { return (cvector){a.re + b.re, a.im + b.im}; }
OPH_INLINE cvector minus(cvector a, cvector b) { return (cvector){a.re - b.re, a.im - b.im}; }
OPH_INLINE cvector scaled(cvector a, real by) { return (cvector){a.re * by, a.im * by}; }
OPH_INLINE cvector conjugate(cvector a) { return (cvector){a.re, -a.im}; }
OPH_INLINE cvector over_i(cvector a) { return (cvector){a.im, -a.re}; }
OPH_INLINE cvector times(cvector a, root w) {
    return (cvector){a.re * w.re - a.im * w.im, a.re * w.im + a.im * w.re};
}

OPH_INLINE void butterfly_4(cvector *y, cvector a, cvector b, cvector c, cvector d) {
    cvector even_sum = plus(a, c), even_difference = minus(a, c);
    cvector odd_sum = plus(b, d), odd_difference = over_i(minus(b, d));
    y[0] = plus(even_sum, odd_sum);
    y[1] = plus(even_difference, odd_difference);
    y[2] = minus(even_sum, odd_sum);
    y[3] = minus(even_difference, odd_difference);
}

OPH_INLINE void butterfly_8(cvector *y, const cvector *x, int64_t gap) {
    const real root_half = 0.70710678118654752440;
    cvector even[4], odd[4];
    butterfly_4(even, x[0], x[2 * gap], x[4 * gap], x[6 * gap]);
    butterfly_4(odd, x[gap], x[3 * gap], x[5 * gap], x[7 * gap]);
    odd[1] = scaled(plus(over_i(odd[1]), odd[1]), root_half);
    odd[2] = over_i(odd[2]);
    odd[3] = scaled(minus(over_i(odd[3]), odd[3]), root_half);
    UNROLLED for (int k = 0; k < 4; k++) {
        y[k] = plus(even[k], odd[k]);
        y[k + 4] = minus(even[k], odd[k]);
    }
}

/* Inputs j and radix - j meet the same cosine and opposite sines, and so do the outputs. */
OPH_INLINE void butterfly_odd(cvector *y, const cvector *x, int64_t gap, int radix,
                              const root *roots, int64_t step) {
    cvector sums[LARGEST_RADIX / 2], differences[LARGEST_RADIX / 2];
    y[0] = x[0];
    for (int j = 0; j < radix / 2; j++) {
        cvector a = x[(j + 1) * gap], b = x[(radix - 1 - j) * gap];
        sums[j] = plus(a, b), differences[j] = minus(b, a);
        y[0] = plus(y[0], sums[j]);
    }
    for (int k = 1; k <= radix / 2; k++) {
        cvector cosines = plus(x[0], scaled(sums[0], roots[k * step].re));
        cvector sines = scaled(differences[0], roots[k * step].im);
        for (int j = 1, power = k; j < radix / 2; j++) {
            power += power + k < radix ? k : k - radix;
            cosines = plus(cosines, scaled(sums[j], roots[power * step].re));
            sines = plus(sines, scaled(differences[j], roots[power * step].im));
        }
        y[k] = plus(cosines, over_i(sines));
        y[radix - k] = minus(cosines, over_i(sines));
    }
}

/* Transform x[0], x[gap] ... in place, and multiply the k-th result by roots[k * turn]. */
OPH_INLINE void butterfly(cvector *x, int64_t gap, int radix, const root *roots, int64_t step,
                          int64_t turn) {
    cvector y[LARGEST_RADIX];
    if (radix == 2) y[0] = plus(x[0], x[gap]), y[1] = minus(x[0], x[gap]);
    else if (radix == 4) butterfly_4(y, x[0], x[gap], x[2 * gap], x[3 * gap]);
    else if (radix == 8) butterfly_8(y, x, gap);
    else butterfly_odd(y, x, gap, radix, roots, step * gap);
    x[0] = y[0];
    for (int k = 1; k < radix; k++) x[k * gap] = turn ? times(y[k], roots[k * turn]) : y[k];
}

OPH_INLINE void pass_of(int radix, cvector *x, int64_t count, int64_t span, const root *roots,
                        int64_t step) {
    int64_t gap = span / radix;
    for (cvector *block = x; block < x + count; block += span) {
        butterfly(block, gap, radix, roots, step, 0);
        for (int64_t j = 1; j < gap; j++) butterfly(block + j, gap, radix, roots, step, j * step);
    }
}

/* Split each transform of `span` among `count` numbers into `radix` shorter ones.
 * roots[step] is exp(-2 pi i / span). A constant radix keeps the butterfly in registers. */
static void pass(int radix, cvector *x, int64_t count, int64_t span, const root *roots,
                 int64_t step) {
    if (step < 1 || radix < 2) __builtin_unreachable(); /* so that `turn` is tested only once */
    switch (radix) {
    case 2: pass_of(2, x, count, span, roots, step); break;
    case 3: pass_of(3, x, count, span, roots, step); break;
    case 4: pass_of(4, x, count, span, roots, step); break;
    case 5: pass_of(5, x, count, span, roots, step); break;
    case 7: pass_of(7, x, count, span, roots, step); break;
    case 8: pass_of(8, x, count, span, roots, step); break;
    default: pass_of(radix | 1, x, count, span, roots, step); /* tells the compiler it is odd */
    }
}

/* `count` is the product of `radices`, and roots[step] is exp(-2 pi i / count). */
static void transform_lanes(cvector *x, int64_t count, const int32_t *radices, const root *roots,
                            int64_t step) {
    if (count * sizeof *x <= CACHED_BYTES) {
        for (int64_t span = count; span > 1; span /= *radices, step *= *radices, radices++)
            pass(*radices, x, count, span, roots, step);
        return;
    }
    pass(*radices, x, count, count, roots, step);
    int64_t shorter = count / *radices;
    for (int k = 0; k < *radices; k++)
        transform_lanes(x + k * shorter, shorter, radices + 1, roots, step * *radices);
}
