/* Winograd's F(2x2, 3x3) in integers: 16 products for four outputs, in place of 36.
 *
 * The filter's transform is doubled on each axis to clear its halves, so the sums come out exactly
 * four times too large. Transformed data stay within 4 * 255 and weights within 9 * 128, which
 * needs 16-bit operands: DEPTH must be 2. */
#ifndef INT8_WINOGRAD_H
#define INT8_WINOGRAD_H

#include "int8_image.h"

enum { POINTS = 16 };

/* Each of these maps values that lie `step` apart, in place. */
OPH_INLINE void spread_taps(halves *g, int step) {
    const halves a = g[0], b = g[step], c = g[2 * step];
    g[0] = a + a, g[step] = a + c + b, g[2 * step] = a + c - b, g[3 * step] = c + c;
}

OPH_INLINE void mix_cells(halves *d, int step) {
    const halves a = d[0], b = d[step], c = d[2 * step], e = d[3 * step];
    d[0] = a - c, d[step] = b + c, d[2 * step] = c - b, d[3 * step] = b - e;
}

OPH_INLINE void gather_sums(words *m, int step) {
    const words b = m[step], c = m[2 * step];
    m[0] += b + c, m[step] = b - c - m[3 * step];
}

/* One filter, (channels, 3, 3), becomes POINTS rows of channels. A row is `pitch` words long,
 * which is a whole number of vectors. */
static void transform_filter(const int8_t *filter, int64_t channels, uint32_t *out, int64_t pitch) {
    for (int64_t first = 0; first < channels; first += 2 * LANES) {
        int16_t taps[9][2 * LANES] = {0};
        for (int64_t c = 0; c < least(2 * LANES, channels - first); c++)
            UNROLLED for (int t = 0; t < 9; t++) taps[t][c] = filter[(first + c) * 9 + t];
        halves g[POINTS];
        UNROLLED for (int t = 0; t < 9; t++) g[t / 3 * 4 + t % 3] = *(halves *)taps[t];
        UNROLLED for (int i = 0; i < 3; i++) spread_taps(g + 4 * i, 1);
        UNROLLED for (int j = 0; j < 4; j++) spread_taps(g + j, 4);
        UNROLLED for (int p = 0; p < POINTS; p++) *(halves *)(out + p * pitch + first / 2) = g[p];
    }
}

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
