/* Small helpers of this folder's C kernels. */
#ifndef OPHOST_OPS_SAMPLING_H
#define OPHOST_OPS_SAMPLING_H

#include <stdlib.h>
#include <string.h>

#include "../../common/transpose.h"

/* A body is included once with `real` as float and once as double. TYPED(f) is then f_float. */
#define JOIN_NOW(a, b) a##_##b
#define JOIN(a, b) JOIN_NOW(a, b)
#define TYPED(name) JOIN(name, real)

#define LANES ((int64_t)(OPH_VECTOR_BYTES / sizeof(real)))

/* total += a * b. The compiler fuses that where it can, except in a scalar sum that it chooses to
 * vectorise. So scalars ask by name, and round as vectors do: a result keeps its bits whichever of
 * the two the size of the batch leads to. */
#define ADD_VECTORS(total, a, b) ((total) += (a) * (b))
#if defined(__FP_FAST_FMAF)
#define ADD_SCALARS(total, a, b) \
    ((total) = _Generic(total, float: __builtin_fmaf(a, b, total), \
                        double: __builtin_fma(a, b, total)))
#else
#define ADD_SCALARS ADD_VECTORS
#endif

enum { LINE_BYTES = 64 };

OPH_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
OPH_INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
OPH_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* Uninitialised memory that starts on a cache line, or NULL. Free `*allocation` afterwards.
 * aligned_alloc would do, but is several times slower, and a task calls this. */
OPH_INLINE void *allocate_lines(int64_t bytes, void **allocation) {
    char *start = *allocation = malloc(bytes + LINE_BYTES);
    return start ? start + -(uintptr_t)start % LINE_BYTES : NULL;
}

#endif
