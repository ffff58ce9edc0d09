/* Small helpers of this folder's C kernels. */
#ifndef OPHOST_OPS_SAMPLING_H
#define OPHOST_OPS_SAMPLING_H

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "../../common/loops.h"
#include "../../common/transpose.h"

/* A body is included once with `real` as float and once as double. TYPED(f) is then f_float. */
#define JOIN_NOW(a, b) a##_##b
#define JOIN(a, b) JOIN_NOW(a, b)
#define TYPED(name) JOIN(name, real)

#define LANES ((int64_t)(OPH_VECTOR_BYTES / sizeof(real)))

/* total += a * b, where `a` is a scalar. Left alone, a compiler fuses some of these and not others.
 * Asked by name, scalars and vectors round alike, so a result keeps its bits whichever of the two
 * the size of the batch leads to. */
#if OPH_VECTOR_BYTES > 16
#define FUSED(total)                                                                      \
    _Generic(total, __m128: _mm_fmadd_ps, __m128d: _mm_fmadd_pd, __m256: _mm256_fmadd_ps, \
             __m256d: _mm256_fmadd_pd, __m512: _mm512_fmadd_ps, __m512d: _mm512_fmadd_pd)
#define ADD_VECTORS(total, a, b) ((total) = FUSED(total)((a) - (typeof(total)){0}, b, total))
#else
#define ADD_VECTORS(total, a, b) ((total) += (a) * (b))
#endif
#if OPH_VECTOR_BYTES > 16 || defined(__aarch64__)
#define ADD_SCALARS(total, a, b) ((total) = _Generic(total, float: fmaf, double: fma)(a, b, total))
#else
#define ADD_SCALARS ADD_VECTORS
#endif

enum { LINE_BYTES = 64 };

/* Uninitialised memory that starts on a cache line, or NULL. Free `*allocation` afterwards.
 * aligned_alloc would do, but is several times slower, and a task calls this. */
OPH_INLINE void *allocate_lines(int64_t bytes, void **allocation) {
    char *start = *allocation = malloc(bytes + LINE_BYTES);
    return start ? start + -(uintptr_t)start % LINE_BYTES : NULL;
}

#endif
