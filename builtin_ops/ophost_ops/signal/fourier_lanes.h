/* Vectors whose lanes belong to different rows, and the transposes that fill and empty them.
 * The including file defines `real` and REAL_BYTES. */
#define REAL real
#define LANES (OPH_VECTOR_BYTES / REAL_BYTES)
#define VECTOR vector
#define TYPED(name) name
#include "../common/lanes.h"

typedef struct {
    vector re, im;
} cvector;

/* The conjugates of the interleaved complex numbers at `numbers`, last first. */
#define PAIRS_REVERSED(i, unused) (LANES - 1 - ((i) ^ 1))
#define IMAGINARY_SIGN(i, unused) ((i) % 2 ? -1 : 1)
OPH_INLINE vector mirrored(const real *numbers) {
    vector x = *(const vector *)numbers;
    return SHUFFLE(x, x, PAIRS_REVERSED, 0) * (vector){EACH_LANE(IMAGINARY_SIGN, 0)};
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
        vector_transpose(tile);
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
        vector_transpose(tile);
        UNROLLED for (int lane = 0; lane < LANES; lane++)
            *(vector *)(first + row_start(lane, rows, stride) + k * parts) = tile[lane];
    }
}
