/* Winograd's method (int8_winograd.h) on a packed image: vectors run along its positions. */
#ifndef INT8_IMAGE_WINOGRAD_H
#define INT8_IMAGE_WINOGRAD_H

#include "int8_image.h"
#include "int8_winograd.h"

/* The 4x4 cells under each position of a tile become POINTS rows, `pitch` words apart, each of
 * which holds TILE_WIDTH words for every slab. */
static void transform_cells(const Layout *layout, const uint32_t *cells, uint32_t *out,
                            int64_t pitch) {
    const int64_t slabs = slab_count(layout), slab_words = slab_pitch(layout);
    for (int64_t slab = 0; slab < slabs; slab++, cells += slab_words, out += TILE_WIDTH) {
        for (int lane = 0; lane < TILE_WIDTH; lane += LANES) {
            halves d[POINTS];
            UNROLLED for (int p = 0; p < POINTS; p++)
                d[p] = *(const halves *)(cells + layout->lists[p] + lane);
            UNROLLED for (int i = 0; i < 4; i++) mix_cells(d + 4 * i, 1);
            UNROLLED for (int j = 0; j < 4; j++) mix_cells(d + j, 4);
            UNROLLED for (int p = 0; p < POINTS; p++) *(halves *)(out + p * pitch + lane) = d[p];
        }
    }
}

/* The lanes of `even` and `odd` in turn, as two vectors. */
OPH_INLINE void zip(signed_words even, signed_words odd, words *out) {
#if OPH_VECTOR_BYTES == 32 /* GCC makes more and slower shuffles of the loop below */
    const native low = _mm256_unpacklo_epi32((native)even, (native)odd);
    const native high = _mm256_unpackhi_epi32((native)even, (native)odd);
    out[0] = (words)_mm256_permute2x128_si256(low, high, 0x20);
    out[1] = (words)_mm256_permute2x128_si256(low, high, 0x31);
#else
    UNROLLED for (int half = 0; half < 2; half++) {
        words mixed = {0};
        UNROLLED for (int lane = 0; lane < LANES; lane++)
            mixed[lane] = (lane % 2 ? odd : even)[(half * LANES + lane) / 2];
        out[half] = mixed;
    }
#endif
}

/* The two rows of outputs that one row of the products gives. */
OPH_INLINE void transform_sums(Tile products[POINTS], int row, words out[2][2 * TILE_VECTORS]) {
    for (int v = 0; v < TILE_VECTORS; v++) {
        words m[POINTS];
        UNROLLED for (int p = 0; p < POINTS; p++) m[p] = products[p][row][v];
        UNROLLED for (int j = 0; j < 4; j++) gather_sums(m + j, 4);
        UNROLLED for (int i = 0; i < 2; i++) {
            gather_sums(m + 4 * i, 1);
            zip((signed_words)m[4 * i] >> 2, (signed_words)m[4 * i + 1] >> 2, out[i] + 2 * v);
        }
    }
}

#endif
