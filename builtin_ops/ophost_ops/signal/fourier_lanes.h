/* Vectors whose lanes belong to different rows, and the transposes that fill and empty them.
 * The including file defines `real`, `real_bits` and REAL_BYTES. */
#include "ophost.h"

#define LANES (OPH_VECTOR_BYTES / REAL_BYTES)
#define UNROLLED _Pragma("GCC unroll 16")

typedef OPH_VECTOR(real) vector;
typedef struct {
    vector re, im;
} cvector;

#define INDICES_2(f, a) f(0, a), f(1, a)
#define INDICES_4(f, a) INDICES_2(f, a), f(2, a), f(3, a)
#define INDICES_8(f, a) INDICES_4(f, a), f(4, a), f(5, a), f(6, a), f(7, a)
#define INDICES_16(f, a) \
    INDICES_8(f, a), f(8, a), f(9, a), f(10, a), f(11, a), f(12, a), f(13, a), f(14, a), f(15, a)
#if LANES == 2
#define INDICES INDICES_2
#elif LANES == 4
#define INDICES INDICES_4
#elif LANES == 8
#define INDICES INDICES_8
#else
#define INDICES INDICES_16
#endif

/* Lane i of the result is lane f(i, a) of x followed by y. */
#if defined(__clang__)
#define SHUFFLE(x, y, f, a) __builtin_shufflevector(x, y, INDICES(f, a))
#else
typedef OPH_VECTOR(real_bits) lane_indices;
#define SHUFFLE(x, y, f, a) __builtin_shuffle(x, y, (lane_indices){INDICES(f, a)})
#endif

/* Shuffles are cheapest within sections of 16 bytes, or of whole sections. */
#define SECTION (16 / REAL_BYTES)
#define ZIP(i, from) (i % 2 * LANES + i / SECTION * SECTION + i % SECTION / 2 + from)
#define EVEN_BLOCKS(i, size) (i & (size) ? LANES + i - (size) : i)
#define ODD_BLOCKS(i, size) (i & (size) ? LANES + i : i + (size))
#define SWAP_BLOCKS(tile, size)                                  \
    UNROLLED for (int r = 0; r < LANES; r++) {                   \
        if (r & (size)) continue;                                \
        vector x = tile[r], y = tile[r + (size)];                \
        tile[r] = SHUFFLE(x, y, EVEN_BLOCKS, size);              \
        tile[r + (size)] = SHUFFLE(x, y, ODD_BLOCKS, size);      \
    }

OPH_INLINE void transpose(vector *tile) {
    UNROLLED for (int round = 1; round < SECTION; round *= 2) {
        vector zipped[LANES];
        UNROLLED for (int r = 0; r < LANES; r += 2) {
            int source = r / SECTION * SECTION + r % SECTION / 2;
            vector x = tile[source], y = tile[source + SECTION / 2];
            zipped[r] = SHUFFLE(x, y, ZIP, 0);
            zipped[r + 1] = SHUFFLE(x, y, ZIP, SECTION / 2);
        }
        UNROLLED for (int r = 0; r < LANES; r++) tile[r] = zipped[r];
    }
#if LANES > SECTION
    SWAP_BLOCKS(tile, SECTION)
#endif
#if LANES > 2 * SECTION
    SWAP_BLOCKS(tile, 2 * SECTION)
#endif
}

/* The conjugates of the interleaved complex numbers at `numbers`, last first. */
#define PAIRS_REVERSED(i, unused) (LANES - 1 - (i ^ 1))
#define IMAGINARY_SIGN(i, unused) (i % 2 ? -1 : 1)
OPH_INLINE vector mirrored(const real *numbers) {
    vector x = *(const vector *)numbers;
    return SHUFFLE(x, x, PAIRS_REVERSED, 0) * (vector){INDICES(IMAGINARY_SIGN, 0)};
}

/* Where a lane's row starts. Lanes past the last row repeat it, so they need no special case. */
OPH_INLINE int64_t row_start(int lane, int64_t rows, int64_t stride) {
    return (lane < rows ? lane : rows - 1) * stride;
}

/* What the columns of a row are: real numbers, or the parts of complex numbers in turn. */
typedef enum { REALS = 1, PAIRS = 2 } layout;

OPH_INLINE vector *part(cvector *number, int index) { return index ? &number->im : &number->re; }

/* Fill the first `count` of `numbers` from up to LANES rows. With REALS, `im` is left alone. */
OPH_INLINE void load_rows(cvector *numbers, int64_t count, layout parts, const real *first,
                          int64_t rows, int64_t stride) {
    int64_t per_tile = LANES / parts;
    if (count < per_tile) {
        for (int64_t j = 0; j < count * parts; j++)
            for (int lane = 0; lane < LANES; lane++) {
                real value = first[row_start(lane, rows, stride) + j];
                (*part(numbers + j / parts, j % parts))[lane] = value;
            }
        return;
    }
    for (int64_t next = 0; next < count; next += per_tile) {
        int64_t k = next + per_tile <= count ? next : count - per_tile; /* the last overlaps */
        vector tile[LANES];
        UNROLLED for (int lane = 0; lane < LANES; lane++)
            tile[lane] = *(const vector *)(first + row_start(lane, rows, stride) + k * parts);
        transpose(tile);
        UNROLLED for (int j = 0; j < LANES; j++)
            *part(numbers + k + j / parts, j % parts) = tile[j];
    }
}

/* The reverse, but the k-th number of each row is taken from numbers[places[k]]. */
OPH_INLINE void store_rows(cvector *numbers, const int32_t *places, int64_t count, layout parts,
                           real *first, int64_t rows, int64_t stride) {
    int64_t per_tile = LANES / parts;
    if (count < per_tile) {
        for (int64_t j = 0; j < count * parts; j++)
            for (int lane = 0; lane < rows; lane++)
                first[lane * stride + j] = (*part(numbers + places[j / parts], j % parts))[lane];
        return;
    }
    for (int64_t next = 0; next < count; next += per_tile) {
        int64_t k = next + per_tile <= count ? next : count - per_tile;
        vector tile[LANES];
        UNROLLED for (int j = 0; j < LANES; j++)
            tile[j] = *part(numbers + places[k + j / parts], j % parts);
        transpose(tile);
        UNROLLED for (int lane = 0; lane < LANES; lane++)
            *(vector *)(first + row_start(lane, rows, stride) + k * parts) = tile[lane];
    }
}
