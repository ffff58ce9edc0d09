/* Vectors of `real`, and functions of them. Define REAL_BYTES as 4 or 8 first.
 * The float32 functions are those of `ophost.vmath`: NaN, infinities, signed zeros and subnormals
 * behave as in C. In float64 there are only exp and log, which are the C library's. */
#ifndef OPHOST_OPS_REAL_VECTOR_H
#define OPHOST_OPS_REAL_VECTOR_H

#include <math.h>

#include "ophost.h"

#if REAL_BYTES == 4
typedef float real;
typedef int32_t real_bits;
#define SIGN_BIT INT32_MIN
#define X86_SUFFIXED(name) name##_ps
#else
typedef double real;
typedef int64_t real_bits;
#define SIGN_BIT INT64_MIN
#define X86_SUFFIXED(name) name##_pd
#endif

typedef OPH_VECTOR(real) vector;
typedef OPH_VECTOR(real_bits) bits;

/* One vector's chain of multiply-adds leaves the processor waiting, so GANG of them go together. */
enum { LANES = OPH_VECTOR_BYTES / REAL_BYTES, GANG = 4 };
#define EACH(u, count) _Pragma("GCC unroll 4") for (int u = 0; u < (count); u++)
#define AT(address) (*(vector *)(address))

OPH_INLINE vector splat(real value) { return value - (vector){0}; } /* a sum would lose -0 */

OPH_INLINE vector choose(bits where, vector then, vector otherwise) {
    return (vector)((where & (bits)then) | (~where & (bits)otherwise));
}

/* `higher` and `lower` give `b` at a tie, and if either is NaN. */
#if defined(__x86_64__)
#include <immintrin.h>
#if OPH_VECTOR_BYTES == 64
#define X86(name) X86_SUFFIXED(_mm512_##name)
#elif OPH_VECTOR_BYTES == 32
#define X86(name) X86_SUFFIXED(_mm256_##name)
#else
#define X86(name) X86_SUFFIXED(_mm_##name)
#endif
OPH_INLINE vector higher(vector a, vector b) { return X86(max)(a, b); }
OPH_INLINE vector lower(vector a, vector b) { return X86(min)(a, b); }
OPH_INLINE vector square_root(vector x) { return X86(sqrt)(x); }
#else
OPH_INLINE vector higher(vector a, vector b) { return choose((bits)(a > b), a, b); }
OPH_INLINE vector lower(vector a, vector b) { return choose((bits)(a < b), a, b); }
OPH_INLINE vector square_root(vector x) {
    for (int i = 0; i < LANES; i++) x[i] = REAL_BYTES == 4 ? sqrtf(x[i]) : sqrt(x[i]);
    return x;
}
#endif

OPH_INLINE vector magnitude(vector x) { return (vector)((bits)x & ~SIGN_BIT); }

OPH_INLINE vector with_sign_of(vector x, vector other) {
    return (vector)((bits)magnitude(x) | ((bits)other & SIGN_BIT));
}

#if REAL_BYTES == 8

OPH_INLINE void exp_in_place(vector *x, int count, int is_moderate) {
    (void)is_moderate;
    EACH(u, count) {
        real lanes[LANES];
        for (int i = 0; i < LANES; i++) lanes[i] = exp(x[u][i]);
        x[u] = AT(lanes);
    }
}

OPH_INLINE vector logarithm(vector x) {
    for (int i = 0; i < LANES; i++) x[i] = log(x[i]);
    return x;
}

#else

typedef OPH_VECTOR(uint32_t) unsigned_bits;

enum { FRACTION_BITS = 23, BIAS = 127 };
/* The first part is short enough for its product with any exponent to be exact. */
#define LN2_HIGH 0.693359375f
#define LN2_LOW -2.12194440e-4f

/* Minimax fits of the relative error, highest power first. */
static const float EXP_SERIES[] = {0.0013871066f, 0.0083662635f, 0.04166743f, 0.16666546f,
                                   0.49999997f};
static const float LOG_SERIES[] = {0.08743746f, -0.14311534f, 0.14916459f, -0.16569826f,
                                   0.19962163f, -0.2500179f,  0.33333948f, -0.4999999f};
static const float ERF_SERIES[] = {-4.0641367e-05f, 0.00038049847f, -0.0012502804f,
                                   -0.00020782082f, 0.019323274f,   -0.10281498f,
                                   -0.6366164f,     -0.12837921f};

OPH_INLINE vector series_of_8(vector x, const float *coefficients) {
    vector total = splat(coefficients[0]);
    for (int i = 1; i < 8; i++) total = total * x + coefficients[i];
    return total;
}

OPH_INLINE vector power_of_two(unsigned_bits biased) { return (vector)(biased << FRACTION_BITS); }

/* Write exp(x) as 2**k * (1 + r + r * r * p). Each `x` becomes r, and the low bits of each of
 * `exponents` are k + offset. */
OPH_INLINE void reduce_exp(vector *x, vector *p, unsigned_bits *exponents, int count, int offset) {
    const float rounder = 1.5f * (1 << FRACTION_BITS) + offset; /* floats this big are whole */
    vector k[GANG];
    EACH(u, count) k[u] = x[u] * 1.44269504f + rounder;
    EACH(u, count) exponents[u] = (unsigned_bits)k[u], k[u] -= rounder;
    EACH(u, count) x[u] -= k[u] * LN2_HIGH;
    EACH(u, count) x[u] -= k[u] * LN2_LOW;
    EACH(u, count) p[u] = splat(EXP_SERIES[0]);
    EACH(term, 4) EACH(u, count) p[u] = p[u] * x[u] + EXP_SERIES[term + 1];
}

/* For up to GANG vectors. `is_moderate` promises that each number is within ±87, or NaN. */
OPH_INLINE void exp_in_place(vector *x, int count, int is_moderate) {
    vector p[GANG];
    unsigned_bits exponents[GANG];
    if (!is_moderate) EACH(u, count) x[u] = lower(splat(89), higher(splat(-176), x[u]));
    reduce_exp(x, p, exponents, count, is_moderate ? BIAS : 2 * BIAS);
    EACH(u, count) p[u] = p[u] * x[u] + 1;
    EACH(u, count) p[u] = p[u] * x[u] + 1;
    /* 2**k is applied in two halves, to reach subnormals and infinity. At the lower limit both
     * are zero, which spares masked values an underflow, slow on many processors. */
    EACH(u, count) {
        unsigned_bits half = exponents[u] >> 1;
        x[u] = is_moderate ? p[u] * power_of_two(exponents[u])
                           : p[u] * power_of_two(half) * power_of_two(exponents[u] - half);
    }
}

OPH_INLINE vector moderate_expm1(vector x) {
    vector p;
    unsigned_bits exponent;
    reduce_exp(&x, &p, &exponent, 1, BIAS);
    vector scale = power_of_two(exponent);
    return (p * (x * x) + x) * scale + (scale - 1);
}

OPH_INLINE vector exp_minus_one(vector x) {
    vector large = x, small = moderate_expm1(lower(splat(20), higher(splat(-20), x)));
    exp_in_place(&large, 1, 0);
    return with_sign_of(choose(x > 20, large, small), x);
}

OPH_INLINE vector logarithm(vector x) {
    bits is_tiny = x < 0x1p-126f;
    unsigned_bits whole = (unsigned_bits)choose(is_tiny, x * 0x1p23f, x);
    /* Write x as 2**k * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). */
    bits exponent = (bits)(whole - (unsigned_bits)splat(0.70710678f)) >> FRACTION_BITS;
    vector f = (vector)(whole - ((unsigned_bits)exponent << FRACTION_BITS)) - 1;
    vector k = __builtin_convertvector(exponent - (is_tiny & FRACTION_BITS), vector);
    vector finite = series_of_8(f, LOG_SERIES) * (f * f) + k * LN2_LOW + f + k * LN2_HIGH;
    vector edge = choose(x == 0, splat(-INFINITY), splat(NAN));
    return choose(x > 0, choose(x < INFINITY, finite, x), edge);
}

OPH_INLINE vector log_of_one_plus(vector x) {
    /* `lost` is NaN where the log is infinite. */
    vector rounded = x + 1, lost = (x - (rounded - 1)) / rounded;
    return with_sign_of(logarithm(rounded) + choose(magnitude(lost) < 1, lost, splat(0)), x);
}

OPH_INLINE vector hyperbolic_tangent(vector x) {
    vector t = moderate_expm1(lower(splat(10), magnitude(x)) * 2);
    return with_sign_of(t / (t + 2), x);
}

OPH_INLINE vector error_function(vector x) {
    vector size = lower(splat(4), magnitude(x));
    return with_sign_of(moderate_expm1(series_of_8(size, ERF_SERIES) * size - size), x);
}

#endif
#endif
