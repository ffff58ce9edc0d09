/* Vectors of probabilities that cannot underflow: each lane has an exponent of its own.
 *
 * They have the range of logarithms, but a sum takes ten plain instructions instead of an exp and
 * a log, and keeps its precision however small it is. Exponents are whole numbers held as reals,
 * so they are exact up to 2**FRACTION_BITS. Zero is an exponent of minus infinity.
 *
 * The including file defines `real`, `real_bits`, FRACTION_BITS, EXPONENT_BIAS and EXP_DEGREE. */
#include <math.h>

#include "ophost.h"

enum { LANES = OPH_VECTOR_BYTES / sizeof(real) };

typedef OPH_VECTOR(real) vector;
typedef OPH_VECTOR(real_bits) bits;
typedef struct {
    vector mantissa, exponent;
} wide;

/* From here to twice this, the reals are the integers, and their low bits count them. */
#define WHOLE ((real)((real_bits)1 << FRACTION_BITS))

OPH_INLINE vector splat(real x) { return x - (vector){0}; }

#define CHOOSE(condition, then, otherwise) blend((bits)(condition), then, otherwise)
OPH_INLINE vector blend(bits mask, vector then, vector otherwise) {
    return (vector)(((bits)then & mask) | ((bits)otherwise & ~mask));
}

/* `b` where either is NaN. */
OPH_INLINE vector larger(vector a, vector b) { return CHOOSE(a > b, a, b); }
OPH_INLINE vector smaller(vector a, vector b) { return CHOOSE(a < b, a, b); }

/* 2**exponent, which is at most EXPONENT_BIAS. Zero on underflow, and for NaN. */
OPH_INLINE vector power_of_two(vector exponent) {
    vector biased = larger(exponent, splat(-EXPONENT_BIAS)) + (WHOLE + EXPONENT_BIAS);
    return (vector)((bits)biased << FRACTION_BITS);
}

OPH_INLINE vector narrowed(wide x) { return x.mantissa * power_of_two(x.exponent); }

/* The same number with a mantissa in [1, 2). */
OPH_INLINE wide normalised(wide x) {
    bits all = (bits)x.mantissa, fraction = all & (((real_bits)1 << FRACTION_BITS) - 1);
    vector shift = (vector)(all >> FRACTION_BITS | (bits)splat(WHOLE)) - (WHOLE + EXPONENT_BIAS);
    return (wide){(vector)(fraction | (bits)splat(1)), x.exponent + shift};
}

OPH_INLINE wide times(wide a, wide b) {
    return (wide){a.mantissa * b.mantissa, a.exponent + b.exponent};
}

OPH_INLINE wide either(bits mask, wide then, wide otherwise) {
    return (wide){blend(mask, then.mantissa, otherwise.mantissa),
                  blend(mask, then.exponent, otherwise.exponent)};
}

OPH_INLINE wide plus(wide a, wide b) {
    bits a_leads = (bits)(a.exponent > b.exponent);
    wide big = either(a_leads, a, b), small = either(a_leads, b, a);
    vector scale = power_of_two(small.exponent - big.exponent);
    return (wide){small.mantissa * scale + big.mantissa, big.exponent};
}

/* exp(x), for x <= 0. NaN shows in the mantissa. */
OPH_INLINE wide wide_exp(vector x) {
    /* The first part is short, so that its product with the exponent is exact. */
    const real ln2_high = 355.0 / 512, ln2_low = -2.1219444005469058277e-4;
    vector exponent = (x * (real)M_LOG2E - WHOLE) + WHOLE;
    /* Far enough out, the remainder is all rounding error. */
    vector rest = CHOOSE(x < -WHOLE / 4, splat(0), x - exponent * ln2_high - exponent * ln2_low);
    double factorial = 1;
#pragma GCC unroll 16
    for (int k = 2; k <= EXP_DEGREE; k++) factorial *= k;
    vector series = splat(1 / factorial);
#pragma GCC unroll 16
    for (int k = EXP_DEGREE; k > 0; k--) {
        factorial /= k;
        series = series * rest + (real)(1 / factorial);
    }
    return (wide){series, exponent};
}

OPH_INLINE real lane_sum(vector x) {
    real sum = x[0];
    for (int lane = 1; lane < LANES; lane++) sum += x[lane];
    return sum;
}

OPH_INLINE real lane_max(vector x) {
    real top = x[0];
    for (int lane = 1; lane < LANES; lane++) top = x[lane] > top ? x[lane] : top;
    return top;
}
