/* Winograd's F(2x2, 3x3) in integers: 16 products for four outputs, in place of 36.
 *
 * The filter's transform is doubled on each axis to clear its halves, so the sums come out exactly
 * four times too large. Transformed data stay within 4 * 255 and weights within 9 * 128, which
 * needs 16-bit operands: DEPTH must be 2. */
#ifndef INT8_WINOGRAD_H
#define INT8_WINOGRAD_H

#include "int8_tile.h"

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
        for (int64_t c = 0; c < smaller(2 * LANES, channels - first); c++)
            UNROLLED for (int t = 0; t < 9; t++) taps[t][c] = filter[(first + c) * 9 + t];
        halves g[POINTS];
        UNROLLED for (int t = 0; t < 9; t++) g[t / 3 * 4 + t % 3] = *(halves *)taps[t];
        UNROLLED for (int i = 0; i < 3; i++) spread_taps(g + 4 * i, 1);
        UNROLLED for (int j = 0; j < 4; j++) spread_taps(g + j, 4);
        UNROLLED for (int p = 0; p < POINTS; p++) *(halves *)(out + p * pitch + first / 2) = g[p];
    }
}

#endif
