/* transpose_float and transpose_double: to[column][row] = from[row][column], on one thread.
 * Strides count elements. The two blocks may have any alignment, but must not overlap. */
#ifndef OPHOST_OPS_TRANSPOSE_H
#define OPHOST_OPS_TRANSPOSE_H

#include "ophost.h"

#if OPH_VECTOR_BYTES > 16
#include <immintrin.h>
#endif

/* A strip is a vector's worth of rows by four columns. It is shuffled only within groups of four
 * floats, which is cheap on every instruction set: the loads do the crossing between groups. */
enum { STRIP_ROWS = OPH_VECTOR_BYTES / sizeof(float), STRIP_COLUMNS = 4 };

typedef OPH_VECTOR(float) strip_vector;

#define STRIP_GROUP(at, a, b, c, d) (at) + (a), (at) + (b), (at) + (c), (at) + (d)
#if OPH_VECTOR_BYTES == 64
#define STRIP_ORDER(...)                                                                   \
    STRIP_GROUP(0, __VA_ARGS__), STRIP_GROUP(4, __VA_ARGS__), STRIP_GROUP(8, __VA_ARGS__), \
        STRIP_GROUP(12, __VA_ARGS__)
#elif OPH_VECTOR_BYTES == 32
#define STRIP_ORDER(...) STRIP_GROUP(0, __VA_ARGS__), STRIP_GROUP(4, __VA_ARGS__)
#else
#define STRIP_ORDER(...) STRIP_GROUP(0, __VA_ARGS__)
#endif

#if defined(__clang__)
#define STRIP_SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, STRIP_ORDER(__VA_ARGS__))
#else
#define STRIP_SHUFFLE(x, y, ...) \
    __builtin_shuffle(x, y, (OPH_VECTOR(int32_t)){STRIP_ORDER(__VA_ARGS__)})
#endif

/* Four floats from every fourth row. */
OPH_INLINE strip_vector load_groups(const float *from, int64_t stride) {
#if OPH_VECTOR_BYTES == 64
    __m512 groups = _mm512_castps128_ps512(_mm_loadu_ps(from));
    groups = _mm512_insertf32x4(groups, _mm_loadu_ps(from + 4 * stride), 1);
    groups = _mm512_insertf32x4(groups, _mm_loadu_ps(from + 8 * stride), 2);
    return _mm512_insertf32x4(groups, _mm_loadu_ps(from + 12 * stride), 3);
#elif OPH_VECTOR_BYTES == 32
    __m256 groups = _mm256_castps128_ps256(_mm_loadu_ps(from));
    return _mm256_insertf128_ps(groups, _mm_loadu_ps(from + 4 * stride), 1);
#else
    (void)stride;
    return *(const strip_vector *)from;
#endif
}

OPH_INLINE void transpose_strip(const float *from, int64_t from_stride, float *to,
                                int64_t to_stride) {
    enum { Y = STRIP_ROWS }; /* where the second vector's indices start */
    strip_vector a = load_groups(from, from_stride);
    strip_vector b = load_groups(from + from_stride, from_stride);
    strip_vector c = load_groups(from + 2 * from_stride, from_stride);
    strip_vector d = load_groups(from + 3 * from_stride, from_stride);
    strip_vector ab_left = STRIP_SHUFFLE(a, b, 0, Y, 1, Y + 1);
    strip_vector cd_left = STRIP_SHUFFLE(c, d, 0, Y, 1, Y + 1);
    strip_vector ab_right = STRIP_SHUFFLE(a, b, 2, Y + 2, 3, Y + 3);
    strip_vector cd_right = STRIP_SHUFFLE(c, d, 2, Y + 2, 3, Y + 3);
    *(strip_vector *)to = STRIP_SHUFFLE(ab_left, cd_left, 0, 1, Y, Y + 1);
    *(strip_vector *)(to + to_stride) = STRIP_SHUFFLE(ab_left, cd_left, 2, 3, Y + 2, Y + 3);
    *(strip_vector *)(to + 2 * to_stride) = STRIP_SHUFFLE(ab_right, cd_right, 0, 1, Y, Y + 1);
    *(strip_vector *)(to + 3 * to_stride) = STRIP_SHUFFLE(ab_right, cd_right, 2, 3, Y + 2, Y + 3);
}

/* The inner loop takes the longer side. */
#define TRANSPOSE_ONE_BY_ONE()                                                          \
    if (rows < columns)                                                                 \
        for (int64_t row = 0; row < rows; row++)                                        \
            for (int64_t column = 0; column < columns; column++)                        \
                to[column * to_stride + row] = from[row * from_stride + column];        \
    else                                                                                \
        for (int64_t column = 0; column < columns; column++)                            \
            for (int64_t row = 0; row < rows; row++)                                    \
                to[column * to_stride + row] = from[row * from_stride + column]

static inline void transpose_float(const float *restrict from, int64_t from_stride,
                                   float *restrict to, int64_t to_stride, int64_t rows,
                                   int64_t columns) {
    if (rows < STRIP_ROWS || columns < STRIP_COLUMNS) {
        TRANSPOSE_ONE_BY_ONE();
        return;
    }
    /* The last strip of each axis steps back to overlap the one before, so there is no tail. */
    int64_t last_row = rows - STRIP_ROWS, last_column = columns - STRIP_COLUMNS;
    for (int64_t row = 0; row < rows; row += STRIP_ROWS) {
        int64_t top = row < last_row ? row : last_row;
        const float *band = from + top * from_stride;
        for (int64_t left = 0; left < last_column; left += STRIP_COLUMNS)
            transpose_strip(band + left, from_stride, to + left * to_stride + top, to_stride);
        transpose_strip(band + last_column, from_stride, to + last_column * to_stride + top,
                        to_stride);
    }
}

static inline void transpose_double(const double *restrict from, int64_t from_stride,
                                    double *restrict to, int64_t to_stride, int64_t rows,
                                    int64_t columns) {
    TRANSPOSE_ONE_BY_ONE();
}

#endif
