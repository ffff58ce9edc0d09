/* Max and sum pooling, for pooling.py, which checks every size.
 *
 * Data is contiguous (planes, depth, height, width, inner): `inner` is 1 if channels come first,
 * and their number if they come last. Every window has a cell inside the data, but for the last
 * ones of an axis, whose result is 0. All of `out`, `argmax` and `in_grad` is written. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "../common/loops.h"

typedef struct {
    int64_t extent, kernel, stride, pad, out;
} Axis;

/* The table that Python passes as int64. */
typedef struct {
    int64_t planes, inner;
    Axis z, y, x;
} Geometry;

typedef struct {
    int64_t begin, end;
} Span;

enum Mode { SUM, MAX, ARGMAX };
enum { BLOCK_BYTES = 12288 }; /* the lines that one task holds between its passes stay in L1 */

/* The cells of the data that a window covers. */
OPH_INLINE Span covered(const Axis *axis, int64_t window) {
    int64_t begin = window * axis->stride - axis->pad;
    return (Span){larger(begin, 0), smaller(begin + axis->kernel, axis->extent)};
}

/* The number of windows that cover any cell. */
OPH_INLINE int64_t live_windows(const Axis *axis) {
    return smaller(axis->out, (axis->extent + axis->pad - 1) / axis->stride + 1);
}

/* x86 has an instruction for the larger of two, which gives the second if either is NaN. */
#if defined(__x86_64__)
#include <immintrin.h>
#if OPH_VECTOR_BYTES == 64
#define MAX_OF(kind) _mm512_max_##kind
#elif OPH_VECTOR_BYTES == 32
#define MAX_OF(kind) _mm256_max_##kind
#else
#define MAX_OF(kind) _mm_max_##kind
#endif
#define LARGER(kind) MAX_OF(kind)
#endif

#define REAL float
#define KIND ps
#define INDEX int32_t
#define NO_INDEX INT32_MAX
#define NAME(name) name##_f32
#include "pooling_body.h"

#define REAL double
#define KIND pd
#define INDEX int64_t
#define NO_INDEX INT64_MAX
#define NAME(name) name##_f64
#include "pooling_body.h"

/* `argmax`, unless null, gets the place in its plane of each window's first maximum. */
OPH_EXPORT int max_pool_f32(const int64_t *geometry, const float *in, float *out, int32_t *argmax) {
    return forward_f32((const Geometry *)geometry, argmax ? ARGMAX : MAX, in, out, argmax, NULL);
}
OPH_EXPORT int max_pool_f64(const int64_t *geometry, const double *in, double *out,
                            int64_t *argmax) {
    return forward_f64((const Geometry *)geometry, argmax ? ARGMAX : MAX, in, out, argmax, NULL);
}

/* Each sum is divided by one of `divisors` for each axis: z.out of them, y.out, then x.out, which
 * are followed by 16 more so that a whole vector can be read. */
OPH_EXPORT int sum_pool_f32(const int64_t *geometry, const float *in, float *out,
                            const float *divisors) {
    return forward_f32((const Geometry *)geometry, SUM, in, out, NULL, divisors);
}
OPH_EXPORT int sum_pool_f64(const int64_t *geometry, const double *in, double *out,
                            const double *divisors) {
    return forward_f64((const Geometry *)geometry, SUM, in, out, NULL, divisors);
}

/* Exactly one of `argmax` and `divisors` is given, as forward had it. */
OPH_EXPORT int unpool_f32(const int64_t *geometry, const float *grad, float *in_grad,
                          const int32_t *argmax, const float *divisors) {
    return backward_f32((const Geometry *)geometry, grad, in_grad, argmax, divisors);
}
OPH_EXPORT int unpool_f64(const int64_t *geometry, const double *grad, double *in_grad,
                          const int64_t *argmax, const double *divisors) {
    return backward_f64((const Geometry *)geometry, grad, in_grad, argmax, divisors);
}
