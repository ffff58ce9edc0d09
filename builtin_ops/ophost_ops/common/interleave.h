/* transpose_any_float: `transpose_float`, which also stays in vectors for two or three channels. */
#ifndef OPHOST_OPS_INTERLEAVE_H
#define OPHOST_OPS_INTERLEAVE_H

#include "transpose.h"

/* With a constant number of ways, the compiler turns these into shuffles. */
OPH_INLINE void interleave(const float *restrict from, int64_t stride, float *restrict to, int ways,
                           int64_t length) {
    for (int64_t i = 0; i < length; i++)
        for (int way = 0; way < ways; way++) to[i * ways + way] = from[way * stride + i];
}

OPH_INLINE void deinterleave(const float *restrict from, float *restrict to, int64_t stride,
                             int ways, int64_t length) {
    float *restrict second = to + stride, *restrict third = to + (ways - 1) * stride;
    for (int64_t i = 0; i < length; i++) {
        to[i] = from[i * ways], second[i] = from[i * ways + 1];
        if (ways == 3) third[i] = from[i * ways + 2];
    }
}

static inline void transpose_any_float(const float *from, int64_t from_stride, float *to,
                                       int64_t to_stride, int64_t rows, int64_t columns) {
    if (rows == to_stride && rows == 2) interleave(from, from_stride, to, 2, columns);
    else if (rows == to_stride && rows == 3) interleave(from, from_stride, to, 3, columns);
    else if (rows == to_stride && rows == 4) interleave(from, from_stride, to, 4, columns);
    else if (columns == from_stride && columns == 2) deinterleave(from, to, to_stride, 2, rows);
    else if (columns == from_stride && columns == 3) deinterleave(from, to, to_stride, 3, rows);
    else transpose_float(from, from_stride, to, to_stride, rows, columns);
}

#endif
