/* What the methods of layer.c share: the job, the register tile and the epilogue. */
#ifndef INT8_LAYER_H
#define INT8_LAYER_H

#include "int8_narrow.h"

/* The table that `Layer` in layer.py makes. `channels` and `filters` are those of one group. */
typedef struct {
    int64_t images, groups, channels, filters, is_signed, is_channels_first;
    int64_t extents[2], kernel[2], stride[2], dilate[2], pad[2], out[2];
} Layer;

/* The table that epilogue.py makes. */
typedef struct {
    Narrowing product, sum;
    int32_t product_factor, residual_factor, residual_flip;
} Epilogue;

typedef enum { DIRECT, WINOGRAD, DEPTHWISE } Method;

/* What follows from a layer on this instruction set. */
typedef struct {
    Method method;
    int64_t pixel, width, height, row_pitch; /* of the staged copy of the input, in operands */
    int64_t runs, run_length;    /* a window is so many runs of neighbouring operands */
    int64_t steps;               /* of one sum */
    int64_t blocks, block_bytes; /* of TILE_WIDTH packed filters, in each group */
} Plan;

typedef struct {
    const Layer *layer;
    Plan plan;
    const Epilogue *epilogue; /* without one, the output is the int32 sums */
    const uint8_t *data, *residual;
    const int8_t *packed;
    const int32_t *bias;
    const float *factors; /* if given, each filter's sums are scaled before the bias is added */
    void *out;
    operand *staged;
    int32_t *reaches; /* for each step, how many bytes from the window's first it reads */
    int64_t positions, spans, span; /* tasks share the positions out in spans */
} Job;

enum { PANEL_BYTES = 20 << 10 }; /* of weights, which stay in L1 for all of a task's tiles */

/* tile[r][v] += the sum over `steps` of a word of row r times vector v of the packed weights.
 *
 * Step s reads row r at reaches[s]. Without `reaches` it reads word s, and the weights are
 * operands already. Each step fetches a share of `ahead`, which will be needed next. */
OPH_INLINE void multiply_pixels(int rows, int vectors, const int8_t *const *pixels,
                                const int32_t *reaches, const int8_t *weights, int64_t steps,
                                const int8_t *ahead, bool is_first, words (*tile)[TILE_VECTORS]) {
    const int vector_bytes = reaches ? VECTOR_OPERANDS : OPH_VECTOR_BYTES;
    Tile sums;
    const int8_t *row[TILE_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) {
        row[r] = pixels[r];
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = is_first ? (words){0} : tile[r][v];
    }
    if (steps < 1) __builtin_unreachable();
    for (int64_t s = 0; s < steps; s++, weights += TILE_VECTORS * vector_bytes) {
        const int64_t reach = reaches ? reaches[s] : 4 * s;
        words w[TILE_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) {
            const int8_t *at = weights + v * vector_bytes;
            w[v] = reaches ? load_weights(at) : *(const words *)at;
        }
        __builtin_prefetch((const void *)((uintptr_t)ahead + s * OPH_VECTOR_BYTES), 0, 2);
        UNROLLED for (int r = 0; r < rows; r++) {
            uint32_t word;
            memcpy(&word, row[r] + reach, 4);
            words x = (words){0} + word;
            LOAD_HERE(x);
            UNROLLED for (int v = 0; v < vectors; v++) {
                sums[r][v] = multiply_add(sums[r][v], x, w[v]);
                KEEP_IN_REGISTER(sums[r][v]);
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) tile[r][v] = sums[r][v];
}

/* The same for any number of rows, a tile at a time. */
OPH_INLINE void multiply_span(int64_t count, int vectors, const int8_t *const *pixels,
                              const int32_t *reaches, const int8_t *weights, int64_t steps,
                              bool is_first, words (*sums)[TILE_VECTORS]) {
    const int64_t bytes = steps * TILE_VECTORS * (reaches ? VECTOR_OPERANDS : OPH_VECTOR_BYTES);
    int64_t row = 0, ahead = bytes;
#define MULTIPLY(rows)                                                                    \
    multiply_pixels(rows, vectors, pixels + row, reaches, weights, steps, weights + ahead, \
                    is_first, sums + row),                                                \
        row += rows, ahead = smaller(ahead + steps * OPH_VECTOR_BYTES, 2 * bytes)
    while (row + TILE_ROWS <= count) MULTIPLY(TILE_ROWS);
    if (row + 4 <= count) MULTIPLY(4);
    if (row + 2 <= count) MULTIPLY(2);
    if (row < count) MULTIPLY(1);
#undef MULTIPLY
}

/* Up to TILE_WIDTH neighbouring filters, and what is added to their sums. */
typedef struct {
    const int8_t *weights;
    int64_t first, count;
    words excess[TILE_VECTORS], starts[TILE_VECTORS]; /* from DATA_OFFSET; the bias less that */
    floats factors[TILE_VECTORS];
} Block;

/* A packed block starts with the total of each filter's weights. */
static void open_block(const Job *job, int64_t index, int64_t first, int64_t count, Block *block) {
    const words *totals = (const words *)(job->packed + index * job->plan.block_bytes);
    *block = (Block){(const int8_t *)(totals + TILE_VECTORS), first, smaller(count, TILE_WIDTH)};
    if (job->bias) memcpy(block->starts, job->bias + first, 4 * block->count);
    if (job->factors) memcpy(block->factors, job->factors + first, 4 * block->count);
    for (int v = 0; v < TILE_VECTORS; v++) {
        block->excess[v] = (uint32_t)DATA_OFFSET(job->layer->is_signed) * totals[v];
        block->starts[v] -= block->excess[v];
    }
}

static void rescale(const Block *block, words (*sums)[TILE_VECTORS], int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            if (v * LANES >= block->count) break;
            const signed_words exact = (signed_words)(sums[i][v] - block->excess[v]);
            const floats x = __builtin_convertvector(exact, floats) * block->factors[v];
            sums[i][v] = (words)__builtin_convertvector(x, signed_words) + block->excess[v];
        }
    }
}

OPH_INLINE void finish_pixels(const Job *job, const Block *block, int64_t width, bool adds,
                              words (*sums)[TILE_VECTORS], int64_t position, int64_t count) {
    const int64_t pitch = job->layer->groups * job->layer->filters;
    const Epilogue how = *job->epilogue;
    const uint8_t *residual = job->residual;
    uint8_t *out = job->out;
    for (int64_t i = 0, at = position * pitch + block->first; i < count; i++, at += pitch) {
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            const int64_t lane = v * LANES, left = width - lane;
            if (left <= 0) break;
            signed_words levels = (signed_words)(sums[i][v] + block->starts[v]);
            levels = narrow(levels, how.product);
            if (adds) {
                signed_words other = load_levels(residual + at + lane, left, how.residual_flip);
                other -= other == -128; /* as -127, so that the sum stays within int32 */
                levels = levels * how.product_factor + other * how.residual_factor;
                levels = narrow(levels, how.sum);
            }
            store_bytes(out + at + lane, levels, left);
        }
    }
}

/* Write the outputs of `count` neighbouring positions. */
static void finish(const Job *job, const Block *block, words (*sums)[TILE_VECTORS],
                   int64_t position, int64_t count) {
    if (job->factors) rescale(block, sums, count);
    if (!job->epilogue) {
        const int64_t pitch = job->layer->groups * job->layer->filters;
        uint32_t *out = (uint32_t *)job->out + position * pitch + block->first;
        for (int64_t i = 0; i < count; i++, out += pitch) {
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[i][v] += block->starts[v];
            if (block->count == TILE_WIDTH) memcpy(out, sums[i], 4 * TILE_WIDTH);
            else memcpy(out, sums[i], 4 * block->count);
        }
    } else if (block->count < TILE_WIDTH) {
        finish_pixels(job, block, block->count, job->residual, sums, position, count);
    } else if (job->residual) {
        finish_pixels(job, block, TILE_WIDTH, true, sums, position, count);
    } else {
        finish_pixels(job, block, TILE_WIDTH, false, sums, position, count);
    }
}

#endif
