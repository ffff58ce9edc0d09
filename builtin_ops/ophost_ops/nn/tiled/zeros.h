/* The product of strip.h for pixels of which many channels are zero, as after a ReLU.
 *
 * It takes one pixel at a time, with several panels side by side, and visits only the channels that
 * are not zero. Each multiply-add then needs a load of its own, so it pays only below a density.
 * The sums are taken in the same order, so with finite weights the results are the same. */

enum {
    WIDE_PANELS = 8 / MATMUL_VECTORS,
    WIDE_VECTORS = WIDE_PANELS * MATMUL_VECTORS,
    MASK_BITS = OPH_VECTOR_BYTES == 64 ? 32 : 64, /* so many rows of the panels stay in L1 */
    MOST_MASKS = 4096,
    MOST_SKIPPING = 108, /* pixels at a time */
    DENSEST_PERCENT = 64,
};

#if defined(__AVX512F__)
OPH_INLINE uint64_t nonzero_lanes(vec v) { return _mm512_cmp_ps_mask(v, (vec){0}, _CMP_NEQ_UQ); }
#elif defined(__AVX2__)
OPH_INLINE uint64_t nonzero_lanes(vec v) { return _mm256_movemask_ps((vec)(v != 0)); }
#endif

#if defined(__AVX2__)
enum { SKIPS_ZEROS = true };
#else /* narrower vectors are not worth their loads */
enum { SKIPS_ZEROS = false };
OPH_INLINE uint64_t nonzero_lanes(vec v) { return (void)v, 0; }
#endif

OPH_INLINE int64_t masks_per_row(const Strip *s) {
    return s->segment_count * s->length / MASK_BITS;
}

/* Mark what is not zero, as (block of channels, row). False if skipping the rest would not pay. */
static bool mark_nonzero(const Strip *s, int64_t rows, uint64_t *masks) {
    int64_t blocks = masks_per_row(s), marked = 0;
    if (rows > MOST_SKIPPING || rows * blocks > MOST_MASKS) return false;
    for (int64_t row = 0; row < rows; row++) {
        uint64_t *to = masks + row;
        for (int64_t segment = 0; segment < s->segment_count; segment++) {
            const float *from = s->in + s->sources[row] + s->segments[segment];
            for (int64_t at = 0; at < s->length; at += MASK_BITS, to += rows) {
                uint64_t bits = 0;
                UNROLLED for (int i = 0; i < MASK_BITS; i += WIDTH)
                    bits |= nonzero_lanes(load(from + at + i)) << i;
                marked += __builtin_popcountll(*to = bits);
            }
        }
        bool is_dense = marked * 100 > (row + 1) * blocks * MASK_BITS * DENSEST_PERCENT;
        if (is_dense && (row == 3 || row == rows - 1)) return false;
    }
    return true;
}

/* Add to one pixel's sums the marked channels of `a` times their rows of the panels. */
OPH_INLINE void add_nonzero(vec *kept, uint64_t bits, const float *a, const float **panels) {
    vec sums[WIDE_VECTORS];
    UNROLLED for (int j = 0; j < WIDE_VECTORS; j++) sums[j] = kept[j];
    for (; bits; bits &= bits - 1) {
        int64_t k = __builtin_ctzll(bits);
        UNROLLED for (int j = 0; j < WIDE_VECTORS; j++) {
            const float *row = panels[j / MATMUL_VECTORS] + k * PANEL_WIDTH;
            sums[j] += a[k] * load(row + j % MATMUL_VECTORS * WIDTH);
        }
    }
    UNROLLED for (int j = 0; j < WIDE_VECTORS; j++) kept[j] = sums[j];
}

/* WIDE_PANELS whole panels, `panel_step` floats apart. */
static void multiply_nonzero(const Strip *s, int64_t rows, const uint64_t *masks,
                             int64_t panel_step) {
    enum { BLOCK = MASK_BITS * PANEL_WIDTH };
    vec kept[MOST_SKIPPING][WIDE_VECTORS];
    memset(kept, 0, rows * sizeof *kept);
    const float *block = s->panel, *last = block + (masks_per_row(s) - 1) * BLOCK;
    int64_t share = ceil_div(BLOCK, rows * LINE_FLOATS) * LINE_FLOATS;
    for (int64_t segment = 0; segment < s->segment_count; segment++)
        for (int64_t at = 0; at < s->length; at += MASK_BITS, block += BLOCK) {
            const float *in = s->in + s->segments[segment] + at, *panels[WIDE_PANELS];
            UNROLLED for (int j = 0; j < WIDE_PANELS; j++) panels[j] = block + j * panel_step;
            /* The next block of weights is fetched a little with each pixel. */
            int64_t ahead = block == last ? s->panel + WIDE_PANELS * panel_step - block : BLOCK;
            for (int64_t row = 0, end = ahead + BLOCK; row < rows; row++) {
                for (int64_t stop = smaller(ahead + share, end); ahead < stop; ahead += LINE_FLOATS)
                    UNROLLED for (int j = 0; j < WIDE_PANELS; j++)
                        __builtin_prefetch(panels[j] + ahead, 0, 2);
                add_nonzero(kept[row], *masks++, in + s->sources[row], panels);
            }
        }
    const Epilogue e = *s->epilogue;
    for (int64_t row = 0; row < rows; row++)
        UNROLLED for (int j = 0; j < WIDE_VECTORS; j++) {
            vec sum = kept[row][j];
            finish_lanes(1, &sum, &e, s->targets + row, s->channel + j * WIDTH, WIDTH);
        }
}
