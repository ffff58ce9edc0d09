/* The product of some pixels with one panel of weights, where a pixel's row of the left matrix is
 * read in place, from several segments of the input. */

typedef struct {
    const float *in;
    const int64_t *sources, *targets; /* for each row, its offset in `in` and in the output */
    const int64_t *segments;          /* offsets from a row's start */
    int64_t segment_count, length;
    const float *panel; /* its rows are `columns` floats, rounded up to whole vectors */
    int64_t columns;
    const Epilogue *epilogue; /* with `channel`; or else whole vectors go to `sums` as they are */
    int64_t channel;
    float *sums;
    bool accumulates;
    const float *ahead, *ahead_end; /* memory to fetch meanwhile: the next panel */
} Strip;

enum { LINE_FLOATS = 16, STEPS = 4 };

OPH_INLINE void multiply_tiles(int rows, int vectors, Strip *s, int64_t first, int64_t count) {
    int width = vectors * WIDTH;
    for (int64_t row = first; row < first + count * rows; row += rows) {
        const int64_t *targets = s->targets + row;
        MATMUL_SUMS(float, sums);
        const float *a[MATMUL_ROWS], *panel = s->panel;
        UNROLLED for (int i = 0; i < rows; i++) {
            a[i] = s->in + s->sources[row + i];
            UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = (vec){0};
        }
        if (s->epilogue) {
            const float *out = s->epilogue->out + s->channel, *residual = s->epilogue->residual;
            UNROLLED for (int i = 0; i < rows; i++)
                UNROLLED for (int j = 0; j < width; j += LINE_FLOATS) {
                    __builtin_prefetch(out + targets[i] + j, 1);
                    if (residual) __builtin_prefetch(residual + s->channel + targets[i] + j);
                }
        } else if (s->accumulates) {
            UNROLLED for (int i = 0; i < rows; i++)
                UNROLLED for (int j = 0; j < vectors; j++)
                    sums[i][j] = load(s->sums + targets[i] + j * WIDTH);
        }
        const float *ahead = s->ahead;
        int64_t ahead_step = ahead < s->ahead_end ? width : 0;
        for (int64_t segment = 0; segment < s->segment_count; segment++) {
            int64_t at = s->segments[segment], end = at + s->length;
            for (; at + STEPS <= end; at += STEPS, panel += STEPS * width, ahead += ahead_step) {
                UNROLLED for (int j = 0; j < width; j += LINE_FLOATS)
                    __builtin_prefetch(ahead + j, 0, 2);
                UNROLLED for (int k = 0; k < STEPS; k++)
                    matmul_step_f32(rows, vectors, sums, a, at + k, panel + k * width);
            }
            _Pragma("GCC unroll 1") for (; at < end; at++, panel += width)
                matmul_step_f32(rows, vectors, sums, a, at, panel);
        }
        s->ahead = ahead;
        if (s->epilogue) {
            UNROLLED for (int j = 0; j < vectors; j++) {
                vec column[MATMUL_ROWS];
                UNROLLED for (int i = 0; i < rows; i++) column[i] = sums[i][j];
                int64_t left = j < vectors - 1 ? WIDTH : s->columns - j * WIDTH;
                finish(rows, rows, column, s->epilogue, targets, s->channel + j * WIDTH, left);
            }
        } else {
            float *to = s->sums;
            UNROLLED for (int i = 0; i < rows; i++)
                UNROLLED for (int j = 0; j < vectors; j++)
                    store(to + targets[i] + j * WIDTH, sums[i][j]);
        }
    }
}

/* Each size of tile is a function of its own: GCC spills the sums if they share one. */
#define EACH_WIDTH(f, rows) f(rows, 1) f(rows, 2) f(rows, 3) f(rows, 4)
#define EACH_SIZE(f) \
    EACH_WIDTH(f, 1) EACH_WIDTH(f, 2) EACH_WIDTH(f, 3) \
    EACH_WIDTH(f, 4) EACH_WIDTH(f, 5) EACH_WIDTH(f, 6)
#define DEFINE(rows, vectors)                                                         \
    static void tiles_##rows##_by_##vectors(Strip *s, int64_t first, int64_t count) { \
        if (rows <= MATMUL_ROWS && vectors <= MATMUL_VECTORS)                         \
            multiply_tiles(rows, vectors, s, first, count);                           \
    }
#define LIST(rows, vectors) [rows][vectors] = tiles_##rows##_by_##vectors,
EACH_SIZE(DEFINE)
static void (*const tiles_of_size[7][5])(Strip *, int64_t, int64_t) = {EACH_SIZE(LIST)};
#undef EACH_WIDTH
#undef EACH_SIZE
#undef DEFINE
#undef LIST

/* The tiles differ by at most a row, as a thin last one could not hide the latency of its sums. */
OPH_INLINE void multiply_strip(Strip *s, int rows) {
    int vectors = ceil_div(s->columns, WIDTH), tiles = (rows + MATMUL_ROWS - 1) / MATMUL_ROWS;
    int height = rows / tiles, taller = rows % tiles;
    if (taller) tiles_of_size[height + 1][vectors](s, 0, taller);
    tiles_of_size[height][vectors](s, taller * (height + 1), tiles - taller);
}
