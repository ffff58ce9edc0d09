/* A 2-D convolution of 8-bit images with packed int8 filters, to channels-last levels or sums.
 * A dense layer is a 1x1 convolution of images of one pixel.
 *
 * Vectors run along the filters, and each word of data is broadcast. The data are first staged:
 * padded, with channels last, as the operands that the instruction set multiplies. The caller
 * makes sure that no sum overflows, that no extent is 0, and that a staged image is under 2 GB. */
#include "int8_layer_winograd.h"

enum {
    SPAN = 10 * TILE_ROWS,     /* positions in a task, whose sums stay in L1 beside a panel */
    CACHED_WEIGHTS = 256 << 10 /* fewer bytes than this stay in L2 as the positions go by */
};

static Method method_of(const Layer *layer) {
    if (layer->groups > 1 && layer->channels == 1 && layer->filters == 1) return DEPTHWISE;
    bool is_plain = DEPTH == 2 && layer->groups == 1;
    for (int axis = 0; axis < 2; axis++)
        is_plain &= layer->kernel[axis] == 3 && layer->stride[axis] == 1 &&
                    layer->dilate[axis] == 1 && layer->out[axis] >= 4;
    /* Winograd's sums are four times ours, and must fit too. */
    const bool fits = layer->channels <= INT32_MAX / (4 * 9 * 255 * 128);
    return is_plain && fits && layer->channels >= 16 ? WINOGRAD : DIRECT;
}

static Plan plan_of(const Layer *layer) {
    const int64_t taps = layer->kernel[0] * layer->kernel[1];
    Plan plan = {method_of(layer), .pixel = layer->groups * layer->channels};
    plan.height = layer->extents[0] + 2 * layer->pad[0];
    plan.width = layer->extents[1] + 2 * layer->pad[1];
    if (plan.method == WINOGRAD) plan.height += plan.height % 2, plan.width += plan.width % 2;
    plan.row_pitch = spread(ceil_div(plan.width * plan.pixel, DEPTH)) * DEPTH;
    /* Joining a row's taps saves most where channels are few: 3 fill no word, but 21 nearly do. */
    plan.runs = layer->groups == 1 && layer->dilate[1] == 1 ? layer->kernel[0] : taps;
    plan.run_length = taps / plan.runs * layer->channels;
    plan.steps = plan.runs * ceil_div(plan.run_length, DEPTH);
    plan.blocks = ceil_div(layer->filters, TILE_WIDTH);
    int64_t filter_bytes = plan.steps * DEPTH;
    if (plan.method == WINOGRAD) {
        plan.steps = ceil_div(layer->channels, DEPTH);
        filter_bytes = 4 * POINTS * plan.steps;
    } else if (plan.method == DEPTHWISE) {
        plan.blocks = ceil_div(layer->groups, TILE_WIDTH);
        filter_bytes = 4 * taps;
    }
    plan.block_bytes = (4 + filter_bytes) * TILE_WIDTH;
    return plan;
}

/* Depthwise blocks run across the groups, and all others lie within one. */
OPH_INLINE int64_t block_count(const Layer *layer, const Plan *plan) {
    return plan->method == DEPTHWISE ? plan->blocks : layer->groups * plan->blocks;
}

typedef struct {
    int64_t first, count, channel;
} Filters;

static Filters filters_of(const Layer *layer, const Plan *plan, int64_t block) {
    const int64_t group = block / plan->blocks, first = block % plan->blocks * TILE_WIDTH;
    if (plan->method == DEPTHWISE)
        return (Filters){first, smaller(TILE_WIDTH, layer->groups - first), first};
    return (Filters){group * layer->filters + first, smaller(TILE_WIDTH, layer->filters - first),
                     group * layer->channels};
}

typedef struct {
    const Layer *layer;
    Plan plan;
    const int8_t *weights;
    int8_t *packed;
} Packing;

static int pack_block(void *closure, int64_t index) {
    const Packing *packing = closure;
    const Layer *layer = packing->layer;
    const Plan plan = packing->plan;
    const Filters filters = filters_of(layer, &plan, index);
    const int64_t channels = layer->channels, taps = layer->kernel[0] * layer->kernel[1];
    const int8_t *weights = packing->weights + filters.first * channels * taps;
    uint32_t *totals = memset(packing->packed + index * plan.block_bytes, 0, plan.block_bytes);
    uint32_t *panels = totals + TILE_WIDTH;
    if (plan.method == WINOGRAD) return pack_winograd(layer, &plan, weights, filters.count, panels);
    const int64_t run_taps = taps / plan.runs, run_room = plan.steps / plan.runs * DEPTH;
    for (int64_t f = 0; f < filters.count; f++, weights += channels * taps) {
        totals[f] = total_of(weights, channels * taps);
        for (int64_t tap = 0; tap < taps; tap++) {
            if (plan.method == DEPTHWISE) {
                /* A word of one operand, beside zeros that cancel the rest of the data's word. */
                panels[tap * TILE_WIDTH + f] = (uint32_t)weights[tap] & (DEPTH == 4 ? 255 : 65535);
                continue;
            }
            uint64_t k = tap / run_taps * run_room + tap % run_taps * channels;
            for (int64_t c = 0; c < channels; c++, k++)
                ((int8_t *)panels)[(k / DEPTH * TILE_WIDTH + f) * DEPTH + k % DEPTH] =
                    weights[c * taps + tap];
        }
    }
    return OPH_OK;
}

OPH_INLINE void interleave_planes(operand *restrict out, const uint8_t *restrict planes,
                                  int64_t pitch, int64_t channels, int64_t width, Coding coding) {
    for (int64_t x = 0; x < width; x++)
        for (int64_t c = 0; c < channels; c++)
            out[x * channels + c] = (operand)((planes[c * pitch + x] ^ coding.flip) + coding.shift);
}

static int stage_row(void *closure, int64_t index) {
    const Job *job = closure;
    const Layer *layer = job->layer;
    const int64_t height = layer->extents[0], width = layer->extents[1], pixel = job->plan.pixel;
    const int64_t image = index / job->plan.height, y = index % job->plan.height - layer->pad[0];
    const int offset = DATA_OFFSET(layer->is_signed);
    const Coding coding = coding_of(layer->is_signed, offset);
    operand *row = job->staged + index * job->plan.row_pitch, *end = row + job->plan.row_pitch;
    if (y >= 0 && y < height) {
        memset(row, offset, layer->pad[1] * pixel * sizeof *row);
        row += layer->pad[1] * pixel;
        const uint8_t *planes = job->data + (image * pixel * height + y) * width;
        const uint8_t *pixels = job->data + (image * height + y) * width * pixel;
        if (!layer->is_channels_first) pack_row(row, pixels, width * pixel, 0, coding);
        else if (pixel == 3) interleave_planes(row, planes, height * width, 3, width, coding);
        else interleave_planes(row, planes, height * width, pixel, width, coding);
        row += width * pixel;
    }
    memset(row, offset, (end - row) * sizeof *row);
    return OPH_OK;
}

/* The first staged byte of the window of each of `count` positions. */
static void find_windows(const Job *job, int64_t position, int64_t count, int64_t channel,
                         const int8_t **windows) {
    const int64_t *out = job->layer->out, *stride = job->layer->stride;
    int64_t x = position % out[1], y = position / out[1] % out[0];
    int64_t top = position / out[1] / out[0] * job->plan.height;
    for (int64_t i = 0; i < count; i++) {
        const operand *row = job->staged + (top + y * stride[0]) * job->plan.row_pitch;
        windows[i] = (const int8_t *)(row + x * stride[1] * job->plan.pixel + channel);
        if (++x < out[1]) continue;
        x = 0;
        if (++y == out[0]) y = 0, top += job->plan.height;
    }
}

static __attribute__((noinline)) void multiply_panel(int64_t count, int64_t filters,
                                                     const int8_t *const *windows,
                                                     const int32_t *reaches, const int8_t *weights,
                                                     int64_t steps, bool is_first,
                                                     words (*sums)[TILE_VECTORS]) {
    if (!reaches) __builtin_unreachable(); /* takes the test out of the tile's loop */
    if (2 * filters > TILE_WIDTH)
        multiply_span(count, TILE_VECTORS, windows, reaches, weights, steps, is_first, sums);
    else multiply_span(count, TILE_VECTORS / 2, windows, reaches, weights, steps, is_first, sums);
}

/* The next LANES operands, each in the low bits of a word. */
OPH_INLINE words load_operands(const int8_t *operands) {
#if DEPTH == 4 || defined(__AVX2__)
    return load_bytes((const uint8_t *)operands, sizeof(operand));
#else
    words lanes = {0};
    UNROLLED for (int i = 0; i < LANES; i++) lanes[i] = ((const operand *)operands)[i];
    return lanes;
#endif
}

static void multiply_depthwise(const Job *job, int64_t count, const int8_t *const *windows,
                               const words *weights, words (*sums)[TILE_VECTORS]) {
    for (int64_t i = 0; i < count; i++) {
        words totals[TILE_VECTORS] = {0};
        for (int64_t tap = 0; tap < job->plan.steps; tap++) {
            const int8_t *pixel = windows[i] + job->reaches[tap];
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                const words x = load_operands(pixel + v * LANES * sizeof(operand));
                totals[v] = multiply_add(totals[v], x, weights[tap * TILE_VECTORS + v]);
            }
        }
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[i][v] = totals[v];
    }
}

static int convolve_directly(void *closure, int64_t index) {
    const Job *job = closure;
    const Plan *plan = &job->plan;
    /* A thread takes neighbouring tasks, which should share whichever is dearer to fetch. */
    const int64_t blocks = block_count(job->layer, plan);
    const bool are_cached = blocks * plan->block_bytes < CACHED_WEIGHTS;
    const int64_t number = are_cached ? index % blocks : index / job->spans;
    const int64_t position = (are_cached ? index / blocks : index % job->spans) * job->span;
    const int64_t count = smaller(job->span, job->positions - position);
    const Filters filters = filters_of(job->layer, plan, number);
    Block block;
    open_block(job, number, filters.first, filters.count, &block);
    const int8_t *windows[SPAN];
    find_windows(job, position, count, filters.channel, windows);

    _Alignas(64) words sums[SPAN][TILE_VECTORS];
    if (plan->method == DEPTHWISE) {
        multiply_depthwise(job, count, windows, (const words *)block.weights, sums);
    } else {
        const int64_t panels = ceil_div(plan->steps * TILE_WIDTH * DEPTH, PANEL_BYTES);
        const int64_t steps = ceil_div(plan->steps, panels);
        for (int64_t s = 0; s < plan->steps; s += steps)
            multiply_panel(count, filters.count, windows, job->reaches + s,
                           block.weights + s * TILE_WIDTH * DEPTH, smaller(steps, plan->steps - s),
                           s == 0, sums);
    }
    finish(job, &block, sums, position, count);
    return OPH_OK;
}

static void find_reaches(const Layer *layer, const Plan *plan, int32_t *reaches) {
    const int64_t run_steps = plan->steps / plan->runs, across = plan->runs / layer->kernel[0];
    for (int64_t run = 0; run < plan->runs; run++) {
        const int64_t first = run / across * layer->dilate[0] * plan->row_pitch +
                              run % across * layer->dilate[1] * plan->pixel;
        for (int64_t s = 0; s < run_steps; s++) *reaches++ = first * sizeof(operand) + 4 * s;
    }
}

/* The last reads run past the staged rows. What they find meets zeros, or is thrown away. */
OPH_INLINE int64_t staged_words(const Layer *layer, const Plan *plan) {
    return layer->images * plan->height * plan->row_pitch / DEPTH + TILE_WIDTH;
}

/* sizes = the words of packed weights, the words of scratch, and a number for the packing: two
 * layers with the same weights and number can share it. */
OPH_EXPORT void measure(const int64_t *table, int64_t *sizes) {
    const Layer *layer = (const Layer *)table;
    const Plan plan = plan_of(layer);
    sizes[0] = block_count(layer, &plan) * plan.block_bytes / 4 + LINE_WORDS;
    sizes[1] = staged_words(layer, &plan) + plan.steps + LINE_WORDS;
    sizes[2] = plan.runs * 3 + plan.method;
}

/* weights: (groups * filters, channels, height, width). */
OPH_EXPORT int pack(const int64_t *table, const int8_t *weights, uint32_t *packed) {
    const Layer *layer = (const Layer *)table;
    Packing packing = {layer, plan_of(layer), weights, (int8_t *)line_aligned(packed)};
    const int64_t blocks = block_count(layer, &packing.plan);
    return oph_parallel_for(pack_block, &packing, blocks, blocks * packing.plan.block_bytes);
}

/* `packed` must not have moved since `pack`. `epilogue`, `bias`, `factors` and `residual` may be
 * NULL. The residual is shaped like the output. */
OPH_EXPORT int convolve(const int64_t *table, const void *epilogue, const void *data,
                        const uint32_t *packed, const int32_t *bias, const float *factors,
                        const void *residual, void *out, uint32_t *scratch) {
    const Layer *layer = (const Layer *)table;
    const Plan plan = plan_of(layer);
    uint32_t *staged = line_aligned(scratch);
    Job job = {layer, plan, epilogue, data, residual,
               (const int8_t *)line_aligned((uint32_t *)packed), bias, factors, out,
               (operand *)staged, (int32_t *)staged + staged_words(layer, &plan)};
    const int64_t rows = layer->images * plan.height;
    oph_parallel_for(stage_row, &job, rows, rows * plan.row_pitch / 4);

    const bool is_winograd = DEPTH == 2 && plan.method == WINOGRAD;
    const int side = is_winograd ? 2 : 1;
    job.positions = layer->images * ceil_div(layer->out[0], side) * ceil_div(layer->out[1], side);
    const int64_t spans = ceil_div(job.positions, is_winograd ? WINOGRAD_SPAN : SPAN);
    job.span = ceil_div(ceil_div(job.positions, spans), TILE_ROWS) * TILE_ROWS;
    job.spans = ceil_div(job.positions, job.span);
    const int64_t blocks = block_count(layer, &plan);
    const int64_t work = job.positions * blocks * plan.block_bytes / 8;
    if (is_winograd)
        return oph_parallel_for(convolve_by_winograd, &job,
                                job.spans * ceil_div(layer->filters, WINOGRAD_FILTERS), work);
    find_reaches(layer, &plan, job.reaches);
    return oph_parallel_for(convolve_directly, &job, job.spans * blocks, work);
}
