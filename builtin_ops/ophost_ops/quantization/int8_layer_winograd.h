/* Winograd's method (int8_winograd.h) with channels last: vectors run along the channels of the
 * data, and then along the filters. A position is a square of 2x2 outputs. */
#ifndef INT8_LAYER_WINOGRAD_H
#define INT8_LAYER_WINOGRAD_H

#include <stdlib.h>

#include "int8_layer.h"
#include "int8_winograd.h"

enum {
    WINOGRAD_SPAN = 4 * TILE_ROWS,
    WINOGRAD_FILTERS = 128, /* of one task, which repay its transforming the data */
};

/* The block's weights, as POINTS panels of steps. */
static int pack_winograd(const Layer *layer, const Plan *plan, const int8_t *weights,
                         int64_t count, uint32_t *panels) {
    const int64_t pitch = ceil_div(plan->steps, LANES) * LANES;
    uint32_t *points = malloc(4 * POINTS * pitch);
    if (!points) return OPH_NO_MEMORY;
    for (int64_t f = 0; f < count; f++) {
        transform_filter(weights + f * layer->channels * 9, layer->channels, points, pitch);
        for (int p = 0; p < POINTS; p++)
            for (int64_t s = 0; s < plan->steps; s++)
                panels[(p * plan->steps + s) * TILE_WIDTH + f] = points[p * pitch + s];
    }
    free(points);
    return OPH_OK;
}

/* One square's 4x4 pixels become POINTS rows of channels, `pitch` words apart. */
OPH_INLINE void transform_square(const Plan *plan, const operand *corner, uint32_t *out,
                                 int64_t pitch) {
    for (int64_t s = 0; s < plan->steps; s += LANES, corner += VECTOR_OPERANDS) {
        halves d[POINTS];
        UNROLLED for (int p = 0; p < POINTS; p++)
            d[p] = *(const halves *)(corner + p / 4 * plan->row_pitch + p % 4 * plan->pixel);
        UNROLLED for (int i = 0; i < 4; i++) mix_cells(d + 4 * i, 1);
        UNROLLED for (int j = 0; j < 4; j++) mix_cells(d + j, 4);
        UNROLLED for (int p = 0; p < POINTS; p++) *(halves *)(out + p * pitch + s) = d[p];
    }
}

static __attribute__((noinline)) void multiply_points(int64_t count, const int8_t *const *rows,
                                                      const int8_t *weights, int64_t steps,
                                                      words (*sums)[TILE_VECTORS]) {
    multiply_span(count, TILE_VECTORS, rows, NULL, weights, steps, true, sums);
}

typedef words Products[WINOGRAD_SPAN + 1][TILE_VECTORS]; /* the spare row staggers cache sets */

/* `position` is that of the first square's first output, and all lie in one row of squares. */
static void finish_squares(const Job *job, const Block *block, Products *products, int64_t first,
                           int64_t count, int64_t position, int64_t height, int64_t width) {
    _Alignas(64) words sums[2][2 * WINOGRAD_SPAN][TILE_VECTORS];
    for (int64_t i = 0; i < count; i++) {
        for (int v = 0; v < TILE_VECTORS; v++) {
            words m[POINTS];
            UNROLLED for (int p = 0; p < POINTS; p++) m[p] = products[p][first + i][v];
            UNROLLED for (int j = 0; j < 4; j++) gather_sums(m + j, 4);
            UNROLLED for (int y = 0; y < 2; y++) {
                gather_sums(m + 4 * y, 1);
                UNROLLED for (int x = 0; x < 2; x++)
                    sums[y][2 * i + x][v] = (words)((signed_words)m[4 * y + x] >> 2);
            }
        }
    }
    for (int64_t y = 0; y < smaller(2, height); y++)
        finish(job, block, sums[y], position + y * job->layer->out[1], smaller(2 * count, width));
}

static int convolve_by_winograd(void *closure, int64_t index) {
    const Job *job = closure;
    const Plan *plan = &job->plan;
    const int64_t *out = job->layer->out;
    const int64_t down = ceil_div(out[0], 2), across = ceil_div(out[1], 2);
    const int64_t first = index % job->spans * job->span;
    const int64_t filter = index / job->spans * WINOGRAD_FILTERS;
    const int64_t count = smaller(job->span, job->positions - first);
    const int64_t row_words = ceil_div(plan->steps, LANES) * LANES;
    const int64_t pitch = spread(count * row_words);
    uint32_t *buffer = malloc(4 * (POINTS * pitch + LINE_WORDS) + POINTS * sizeof(Products));
    if (!buffer) return OPH_NO_MEMORY;
    uint32_t *mixed = line_aligned(buffer);
    Products *products = (Products *)(mixed + POINTS * pitch);

    for (int64_t i = 0; i < count; i++) {
        const int64_t line = (first + i) / across, x = (first + i) % across * 2;
        const int64_t y = line / down * plan->height + line % down * 2;
        transform_square(plan, job->staged + y * plan->row_pitch + x * plan->pixel,
                         mixed + i * row_words, pitch);
    }
    const int64_t end = smaller(filter + WINOGRAD_FILTERS, job->layer->filters);
    for (int64_t f = filter; f < end; f += TILE_WIDTH) {
        Block block;
        open_block(job, f / TILE_WIDTH, f, end - f, &block);
        for (int p = 0; p < POINTS; p++) {
            const int8_t *rows[WINOGRAD_SPAN];
            for (int64_t i = 0; i < count; i++)
                rows[i] = (const int8_t *)(mixed + p * pitch + i * row_words);
            multiply_points(count, rows, block.weights + 4 * p * plan->steps * TILE_WIDTH,
                            plan->steps, products[p]);
        }
        for (int64_t i = 0, run; i < count; i += run) {
            const int64_t line = (first + i) / across, x = (first + i) % across * 2;
            const int64_t y = line % down * 2, position = (line / down * out[0] + y) * out[1] + x;
            run = smaller(count - i, across - x / 2);
            finish_squares(job, &block, products, i, run, position, out[0] - y, out[1] - x);
        }
    }
    free(buffer);
    return OPH_OK;
}

#endif
