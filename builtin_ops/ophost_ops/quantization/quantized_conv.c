/* Convolution of 8-bit images with int8 filters, to exact int32 sums.
 *
 * Vectors run along the positions of a packed copy of the input, in which every tap is a
 * contiguous read. The caller makes sure that no result overflows, and that no extent is 0. */
#include <stdlib.h>

#include "int8_image_winograd.h"

enum {
    TASK_FILTERS = 16 * TILE_ROWS,
    TASK_STEPS = 4096, /* a task takes more tiles until it has about this many steps of a row */
};

typedef struct {
    const Layout *layout;
    const uint8_t *data;
    const int8_t *weights;
    uint32_t *out;
    bool is_signed, is_winograd;
    uint32_t *filters; /* the last word of each is the total of its weights */
    /* In the scratch buffer: */
    uint32_t *cells, *starts;
    int64_t *offsets;
    int64_t filter_pitch, task_tiles;
} Job;

/* The words of one filter at one of Winograd's points. */
OPH_INLINE int64_t point_pitch(const Layout *layout) {
    return ceil_div(slab_count(layout), LANES) * LANES;
}

static int64_t filter_pitch(const Layout *layout, bool is_winograd) {
    const int64_t steps = slab_count(layout) * layout->taps;
    return spread(1 + (is_winograd ? POINTS * point_pitch(layout) : steps + LANES));
}

/* Where each part of the scratch buffer starts, in words. The cells come first. */
typedef struct {
    int64_t offsets, starts, end;
} Parts;

static Parts parts_of(const Layout *layout) {
    const int64_t slabs = slab_count(layout);
    Parts parts = {layout->images * layout->groups * slabs * slab_pitch(layout)};
    parts.starts = parts.offsets + 2 * slabs * layout->taps;
    parts.end = parts.starts + layout->groups * layout->filters;
    return parts;
}

static int pack_cells(void *closure, int64_t index) {
    const Job *job = closure;
    const Layout *layout = job->layout;
    const int64_t slabs = slab_count(layout), pitch = volume(layout->extents);
    const int64_t channel = index % slabs * DEPTH;
    const int64_t start = (index / slabs * layout->channels + channel) * pitch;
    const int64_t size = layout->images * layout->groups * layout->channels * pitch;
    const int offset = DATA_OFFSET(job->is_signed);
    const Source source = {job->data + start, layout->channels - channel, pitch, size - start,
                           coding_of(job->is_signed, offset)};
    pack_slab(layout, source, offset, job->cells + index * slab_pitch(layout));
    return OPH_OK;
}

static int pack_filter(void *closure, int64_t filter) {
    const Job *job = closure;
    const Layout *layout = job->layout;
    const int64_t channels = layout->channels, taps = job->is_winograd ? 9 : layout->taps;
    const int64_t depth = channels * taps, size = layout->groups * layout->filters * depth;
    const int8_t *weights = job->weights + filter * depth;
    uint32_t *out = job->filters + filter * job->filter_pitch;
    out[job->filter_pitch - 1] = total_of(weights, depth);
    if (job->is_winograd) {
        transform_filter(weights, channels, out, point_pitch(layout));
    } else if (taps == 1) {
        pack_weights((operand *)out, weights, channels, slab_count(layout) * DEPTH);
    } else {
        for (int64_t c = 0; c < channels; c += DEPTH, out += taps) {
            const Source source = {(const uint8_t *)weights + c * taps, channels - c, taps,
                                   size - filter * depth - c * taps, coding_of(true, 0)};
            interleave(out, source, 0, 1, taps);
        }
    }
    return OPH_OK;
}

/* `rows` filters, at most TILE_ROWS, times one tile of positions. */
OPH_INLINE void multiply_filters(int64_t rows, const uint32_t *filters, int64_t pitch,
                                 const uint32_t *cells, const int64_t *offsets, int64_t steps,
                                 Tile sums) {
#define MULTIPLY(count, first)                                                                  \
    multiply_tile(count, TILE_VECTORS, ONE_WORD, filters + (first) * pitch, 4 * pitch, cells, \
                  LANES, offsets, steps, sums + (first))
    if (rows == TILE_ROWS) {
        MULTIPLY(TILE_ROWS, 0);
        return;
    }
    if (rows & 4) MULTIPLY(4, 0);
    if (rows & 2) MULTIPLY(2, 0);
    if (rows & 1) MULTIPLY(1, rows - 1);
#undef MULTIPLY
}
_Static_assert(TILE_ROWS <= 6, "a short tile must not need both four rows and two");

/* What a task computes: some filters of one group, at some positions of one image. */
typedef struct {
    const uint32_t *cells, *filters, *starts;
    uint32_t *out;
    int64_t count, position, end;
} Block;

static Block block_of(const Job *job, int64_t index) {
    const Layout *layout = job->layout;
    const int64_t span = job->task_tiles * TILE_WIDTH, spans = ceil_div(layout->positions, span);
    const int64_t parts = layout->images * layout->groups;
    const int64_t position = index % spans * span, part = index / spans % parts;
    const int64_t first = index / spans / parts * TASK_FILTERS;
    const int64_t filter = part % layout->groups * layout->filters + first;
    return (Block){job->cells + part * slab_count(layout) * slab_pitch(layout),
                   job->filters + filter * job->filter_pitch,
                   job->starts + filter,
                   job->out + (part * layout->filters + first) * volume(layout->out),
                   smaller(TASK_FILTERS, layout->filters - first),
                   position,
                   smaller(position + span, layout->positions)};
}

static int convolve_directly(void *closure, int64_t index) {
    const Job *job = closure;
    const Layout *layout = job->layout;
    const Block block = block_of(job, index);
    const int64_t steps = slab_count(layout) * layout->taps, plane = volume(layout->out);
    const int64_t pitch = job->filter_pitch, *offsets = job->offsets;
    if (!offsets) __builtin_unreachable(); /* takes the test out of the tile's loop */
    for (int64_t position = block.position; position < block.end; position += TILE_WIDTH) {
        Run runs[TILE_WIDTH];
        const int found = find_runs(layout, position, 1, runs);
        for (int64_t f = 0; f < block.count && found; f += TILE_ROWS) {
            const int64_t rows = smaller(TILE_ROWS, block.count - f);
            _Alignas(64) Tile sums;
            multiply_filters(rows, block.filters + f * pitch, pitch, block.cells + position,
                             offsets, steps, sums);
            for (int r = 0; r < rows; r++)
                store_runs(block.out + (f + r) * plane, sums[r], block.starts[f + r], runs, found);
        }
    }
    return OPH_OK;
}

static int convolve_by_winograd(void *closure, int64_t index) {
    const Job *job = closure;
    const Layout *layout = job->layout;
    const Block block = block_of(job, index);
    const int64_t slabs = slab_count(layout), plane = volume(layout->out);
    const int64_t pitch = job->filter_pitch, mixed_pitch = spread(slabs * TILE_WIDTH);
    uint32_t *buffer = malloc(4 * (POINTS * mixed_pitch + LINE_WORDS));
    if (!buffer) return OPH_NO_MEMORY;
    uint32_t *mixed = line_aligned(buffer);
    for (int64_t position = block.position; position < block.end; position += TILE_WIDTH) {
        Run runs[2 * TILE_WIDTH];
        const int found = find_runs(layout, position, 2, runs);
        transform_cells(layout, block.cells + position, mixed, mixed_pitch);
        for (int64_t f = 0; f < block.count; f += TILE_ROWS) {
            const int64_t rows = smaller(TILE_ROWS, block.count - f);
            _Alignas(64) Tile products[POINTS];
            _Alignas(64) words sums[TILE_ROWS][2][2 * TILE_VECTORS];
            for (int p = 0; p < POINTS; p++)
                multiply_filters(rows, block.filters + f * pitch + p * point_pitch(layout), pitch,
                                 mixed + p * mixed_pitch, NULL, slabs, products[p]);
            /* Two loops, as a load that straddles two stores just made would stall. */
            for (int r = 0; r < rows; r++) transform_sums(products, r, sums[r]);
            for (int r = 0; r < rows; r++)
                store_runs(block.out + (f + r) * plane, (words *)sums[r], block.starts[f + r], runs,
                           found);
        }
    }
    free(buffer);
    return OPH_OK;
}

/* Whether `convolve` may be asked for Winograd's method. */
OPH_EXPORT int64_t has_winograd(void) { return DEPTH == 2; }

OPH_EXPORT int64_t scratch_words(const int64_t *table) {
    return parts_of((const Layout *)table).end + LINE_WORDS;
}

OPH_EXPORT int64_t packed_words(const int64_t *table, int is_winograd) {
    const Layout *layout = (const Layout *)table;
    return layout->groups * layout->filters * filter_pitch(layout, is_winograd);
}

/* For Winograd's method, `table` describes 4x4 windows with a stride of 2. */
OPH_EXPORT int pack(const int64_t *table, int is_winograd, const int8_t *weights,
                    uint32_t *packed) {
    const Layout *layout = (const Layout *)table;
    Job job = {layout, .weights = weights, .is_winograd = is_winograd, .filters = packed,
               .filter_pitch = filter_pitch(layout, is_winograd)};
    const int64_t filters = layout->groups * layout->filters;
    return oph_parallel_for(pack_filter, &job, filters, filters * job.filter_pitch);
}

/* `bias` may be NULL. */
OPH_EXPORT int convolve(const int64_t *table, int is_winograd, const void *data, int is_signed,
                        const uint32_t *packed, const int32_t *bias, int32_t *out,
                        uint32_t *scratch) {
    const Layout *layout = (const Layout *)table;
    const Parts parts = parts_of(layout);
    const int64_t slabs = slab_count(layout), taps = layout->taps, pitch = slab_pitch(layout);
    uint32_t *base = line_aligned(scratch);
    Job job = {layout, data, NULL, (uint32_t *)out, is_signed, is_winograd,
               .filters = (uint32_t *)packed,
               .cells = base,
               .starts = base + parts.starts,
               .offsets = (int64_t *)(base + parts.offsets),
               .filter_pitch = filter_pitch(layout, is_winograd),
               .task_tiles = ceil_div(TASK_STEPS, layout->filters * slabs * taps)};
    for (int64_t f = 0; f < layout->groups * layout->filters; f++)
        job.starts[f] = (bias ? (uint32_t)bias[f] : 0) -
                        (uint32_t)DATA_OFFSET(is_signed) * packed[(f + 1) * job.filter_pitch - 1];
    for (int64_t slab = 0; slab < slabs; slab++)
        for (int64_t tap = 0; tap < taps; tap++)
            job.offsets[slab * taps + tap] = slab * pitch + layout->lists[tap];

    const int64_t copies = layout->images * layout->groups;
    oph_parallel_for(pack_cells, &job, copies * slabs, parts.offsets);
    const int64_t tasks = copies * ceil_div(layout->filters, TASK_FILTERS) *
                          ceil_div(layout->positions, job.task_tiles * TILE_WIDTH);
    const int64_t work = copies * layout->filters * layout->positions * slabs * taps;
    return oph_parallel_for(is_winograd ? convolve_by_winograd : convolve_directly, &job, tasks,
                            work / 2);
}
