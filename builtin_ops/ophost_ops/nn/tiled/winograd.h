/* 3x3 convolution of stride 1 on tiles of 4x4 outputs, as a matrix product at each of 36 points.
 *
 * The weights are those of the direct method, and are transformed as they are used. That costs
 * about as much as two more tiles, and spares reading four times as many of them from memory.
 *
 * A NaN or infinity would spread through its tile, so the job notes any, for the caller to use the
 * direct method. */
#include "winograd_forms.h"

enum { POINTS = 36, MOST_TILES = 96, MOST_CHANNEL_BLOCK = 256 }; /* as in winograd.py */

typedef struct {
    Layer layer;
    int64_t count, height, width, out_height, out_width, pad_y, pad_x;
    int64_t tile_block, channel_block; /* the latter is a multiple of 16 */
} Tiling;

OPH_INLINE int64_t tile_count(const Tiling *t) {
    return t->count * ceil_div(t->out_height, 4) * ceil_div(t->out_width, 4);
}

/* Transformed tiles are (channel block, point, tile, channel). The extra line keeps the 36 planes
 * from sharing a few sets of the cache. */
OPH_INLINE int64_t plane_size(int64_t tiles, int64_t channels) {
    return (ceil_div(tiles * channels, LINE_FLOATS) | 1) * LINE_FLOATS;
}

OPH_INLINE int64_t block_size(const Tiling *t) {
    return ceil_div(t->layer.channels, t->channel_block) * POINTS *
           plane_size(t->tile_block, t->channel_block);
}

typedef struct {
    int64_t image, y, x;
} Corner;

OPH_INLINE Corner corner_of(const Tiling *t, int64_t tile) {
    int64_t across = ceil_div(t->out_width, 4), down = ceil_div(t->out_height, 4);
    int64_t line = tile / across;
    return (Corner){line / down, line % down * 4, tile % across * 4};
}

static const float no_pixel[MOST_CHANNEL_BLOCK];

/* Point at channel `first` of a square of pixels, or at zeros for those outside the image. */
OPH_INLINE void point_at(const float **pixels, int side, const float *images, Corner c,
                         int64_t height, int64_t width, int64_t channels, int64_t first) {
    const float *corner = images + ((c.image * height + c.y) * width + c.x) * channels + first;
    UNROLLED for (int i = 0; i < side; i++) {
        bool is_inside = (uint64_t)(c.y + i) < (uint64_t)height;
        UNROLLED for (int j = 0; j < side; j++)
            pixels[i * side + j] = is_inside && (uint64_t)(c.x + j) < (uint64_t)width
                                       ? corner + (i * width + j) * channels
                                       : no_pixel;
    }
}

OPH_INLINE void transform_inputs(const float **pixels, int64_t at, int lanes, float *to,
                                 int64_t plane) {
    vec half[POINTS], line[6];
    _Pragma("GCC unroll 1") for (int j = 0; j < 6; j++) {
        UNROLLED for (int i = 0; i < 6; i++) line[i] = load_lanes(pixels[i * 6 + j] + at, lanes);
        input_form(line, 1, half + j, 6);
    }
    _Pragma("GCC unroll 1") for (int i = 0; i < 6; i++) {
        input_form(half + i * 6, 1, line, 1);
        UNROLLED for (int j = 0; j < 6; j++, to += plane) store(to, line[j]);
    }
}

/* Transform one tile, to its place among `tiles`. */
static void transform_tile(const Tiling *t, const float *in, int64_t tile, float *to,
                           int64_t tiles) {
    int64_t channels = t->layer.channels, plane = plane_size(tiles, t->channel_block);
    Corner c = corner_of(t, tile);
    c.y -= t->pad_y, c.x -= t->pad_x;
    for (int64_t first = 0; first < channels; first += t->channel_block, to += POINTS * plane) {
        const float *pixels[POINTS];
        point_at(pixels, 6, in, c, t->height, t->width, channels, first);
        int64_t count = smaller(t->channel_block, channels - first), at = 0;
        for (; at + WIDTH <= count; at += WIDTH)
            transform_inputs(pixels, at, WIDTH, to + at, plane);
        if (at < count) transform_inputs(pixels, at, count - at, to + at, plane);
    }
}

typedef struct {
    const Tiling *tiling;
    const float *in, *packed;
    Epilogue epilogue;
    atomic_bool is_spoilt;
    Rooms rooms;
} WinogradJob;

/* The six points of one line of the 6x6, for `size` floats of each tap. */
OPH_INLINE void transform_weights(int line, const float *taps, int64_t tap_step, int64_t size,
                                  float *to, int64_t plane) {
    for (int64_t at = 0; at < size; at += WIDTH) {
        vec g[3];
        UNROLLED for (int j = 0; j < 3; j++) {
            const float *top = taps + j * tap_step + at;
            g[j] = weight_form(line, load(top), load(top + 3 * tap_step), load(top + 6 * tap_step));
        }
        UNROLLED for (int j = 0; j < 6; j++)
            store(to + j * plane + at, weight_form(j, g[0], g[1], g[2]));
    }
}

/* Returns zeros, unless a result is not finite. */
static vec store_tile(const WinogradJob *job, int64_t tile, Panel p, const float *sums,
                      int64_t plane) {
    const Tiling *t = job->tiling;
    Corner c = corner_of(t, tile);
    int64_t filters = t->layer.filters, lines = smaller(4, t->out_height - c.y);
    int64_t start = ((c.image * t->out_height + c.y) * t->out_width + c.x) * filters;
    int64_t pixels[4] = {0, filters, 2 * filters, 3 * filters};
    int64_t used = smaller(4, t->out_width - c.x);
    Epilogue e = job->epilogue;
    vec total = {0};
    for (int64_t at = 0; at < p.columns; at += WIDTH) {
        vec half[4 * 6], line[6];
        _Pragma("GCC unroll 1") for (int j = 0; j < 6; j++) {
            UNROLLED for (int i = 0; i < 6; i++) line[i] = load(sums + (i * 6 + j) * plane + at);
            output_form(line, 1, half + j, 6);
        }
        _Pragma("GCC unroll 1") for (int i = 0; i < lines; i++) {
            output_form(half + i * 6, 1, line, 1);
            total += (line[0] + line[1]) + (line[2] + line[3]);
            int64_t targets[4];
            UNROLLED for (int j = 0; j < 4; j++)
                targets[j] = start + i * t->out_width * filters + pixels[j];
            finish(4, used, line, &e, targets, p.first + at, p.columns - at);
        }
    }
    return total - total;
}

/* One block of tiles, transformed already, times one panel. */
static void multiply_panel(WinogradJob *job, int64_t block, int64_t panel, const float *inputs,
                           float *room) {
    const Tiling *t = job->tiling;
    Panel p = panel_at(&t->layer, panel);
    int64_t channels = t->layer.channels, first_tile = block * t->tile_block;
    int64_t tiles = smaller(t->tile_block, tile_count(t) - first_tile);
    int64_t input_plane = plane_size(t->tile_block, t->channel_block);
    int64_t tap_step = channels * p.width;
    int64_t sum_plane = plane_size(tiles, p.width);
    int64_t weight_plane = plane_size(t->channel_block, p.width);
    float *weights = room, *sums = room + 6 * weight_plane;
    int64_t sources[MOST_TILES], targets[MOST_TILES], start = 0;
    for (int64_t i = 0; i < tiles; i++) sources[i] = i * t->channel_block, targets[i] = i * p.width;
    Strip strip = {.sources = sources, .targets = targets, .segments = &start, .segment_count = 1,
                   .columns = p.columns};

    for (int64_t first = 0; first < channels; first += t->channel_block) {
        strip.length = smaller(t->channel_block, channels - first), strip.accumulates = first > 0;
        const float *taps = job->packed + p.offset + first * p.width;
        int64_t size = strip.length * p.width;
        bool is_last = first + strip.length == channels;
        const float *next = is_last ? job->packed + p.offset + 9 * tap_step : taps + size;
        int64_t share = (is_last ? smaller(t->channel_block, channels) * p.width : size) / 4;
        for (int line = 0; line < 6; line++) {
            switch (line) {
#define LINE(n) case n: transform_weights(n, taps, tap_step, size, weights, weight_plane); break;
                LINE(0) LINE(1) LINE(2) LINE(3) LINE(4) LINE(5)
#undef LINE
            }
            for (int j = 0, point = line * 6; j < 6; j++, point++, inputs += input_plane) {
                strip.in = inputs, strip.panel = weights + j * weight_plane;
                strip.sums = sums + point * sum_plane;
                strip.ahead = next + point / 4 * tap_step + point % 4 * share;
                strip.ahead_end = strip.ahead + share;
                multiply_strip(&strip, tiles);
            }
        }
    }
    vec faults = {0};
    for (int64_t i = 0; i < tiles; i++)
        faults += store_tile(job, first_tile + i, p, sums + i * p.width, sum_plane);
    if (vector_sum_f32(faults) != 0) job->is_spoilt = true;
}

/* A thread's tasks are mostly consecutive, so its room often has the block's transforms already.
 * Making them again is quicker than reading them from another core's cache. */
static int convolve_panel(void *closure, int64_t index) {
    WinogradJob *job = closure;
    const Tiling *t = job->tiling;
    int64_t panels = panel_count(&t->layer), block = index / panels, first = block * t->tile_block;
    Room *room = enter_room(&job->rooms);
    float *inputs = room->memory;
    if (room->holds != block + 1)
        for (int64_t i = 0; i < smaller(t->tile_block, tile_count(t) - first); i++)
            transform_tile(t, job->in, first + i, inputs + i * t->channel_block, t->tile_block);
    room->holds = block + 1;
    multiply_panel(job, block, index % panels, inputs, inputs + block_size(t));
    leave_room(room);
    return OPH_OK;
}

/* Returns whether all results are finite. */
static bool run_winograd(const Tiling *t, const float *in, const float *packed, Epilogue epilogue,
                         Rooms rooms) {
    const Layer *l = &t->layer;
    WinogradJob job = {t, in, packed, epilogue, false, rooms};
    int64_t tiles = tile_count(t), tasks = ceil_div(tiles, t->tile_block) * panel_count(l);
    oph_parallel_for(convolve_panel, &job, tasks, tiles * POINTS * l->channels * l->filters / 4);
    return !job.is_spoilt;
}

/* The weights' gradient sums, at each point, the transformed inputs times the transformed gradients
 * of the outputs. It takes `tile_block` tiles at a time. */
typedef struct {
    const Tiling *tiling;
    const float *in, *grad;
    float *inputs, *grads, *weight;
    int64_t first_tile, tiles;
    atomic_bool is_spoilt;
    Rooms rooms;
} WinogradGradientJob;

static int transform_both(void *closure, int64_t index) {
    WinogradGradientJob *job = closure;
    const Tiling *t = job->tiling;
    int64_t tile = job->first_tile + index, filters = t->layer.filters;
    transform_tile(t, job->in, tile, job->inputs + index * t->channel_block, job->tiles);
    int64_t plane = plane_size(job->tiles, PANEL_WIDTH);
    Corner c = corner_of(t, tile);
    for (int64_t first = 0; first < filters; first += PANEL_WIDTH) {
        const float *pixels[16];
        point_at(pixels, 4, job->grad, c, t->out_height, t->out_width, filters, first);
        for (int64_t at = 0; at < smaller(PANEL_WIDTH, filters - first); at += WIDTH) {
            int lanes = smaller(WIDTH, filters - first - at);
            float *to =
                job->grads + first / PANEL_WIDTH * POINTS * plane + index * PANEL_WIDTH + at;
            vec half[6 * 4], line[6];
            for (int j = 0; j < 4; j++) {
                UNROLLED for (int i = 0; i < 4; i++)
                    line[i] = load_lanes(pixels[i * 4 + j] + at, lanes);
                output_form_transposed(line, 1, half + j, 4);
            }
            _Pragma("GCC unroll 1") for (int i = 0; i < 6; i++) {
                output_form_transposed(half + i * 4, 1, line, 1);
                UNROLLED for (int j = 0; j < 6; j++, to += plane) store(to, line[j]);
            }
        }
    }
    return OPH_OK;
}

static int correlate_points(void *closure, int64_t index) {
    WinogradGradientJob *job = closure;
    const Tiling *t = job->tiling;
    const Layer *l = &t->layer;
    int64_t block = index / panel_count(l), panel = index % panel_count(l);
    Panel p = panel_at(l, panel);
    int64_t first = block * t->channel_block;
    int64_t channels = smaller(t->channel_block, l->channels - first);
    int64_t input_plane = plane_size(job->tiles, t->channel_block);
    int64_t grad_plane = plane_size(job->tiles, PANEL_WIDTH);
    int64_t plane = plane_size(t->channel_block, PANEL_WIDTH);
    Room *room = enter_room(&job->rooms);
    float *sums = room->memory, *taps = sums + POINTS * plane;
    for (int point = 0; point < POINTS; point++) {
        matrix_f32 inputs = {job->inputs + (block * POINTS + point) * input_plane, 1,
                             t->channel_block};
        const float *grads = job->grads + (panel * POINTS + point) * grad_plane;
        matmul_panel_f32(channels, p.width, job->tiles, inputs, grads, sums + point * plane,
                         PANEL_WIDTH, false);
    }
    vec total = {0};
    for (int64_t c = 0; c < channels; c++)
        for (int64_t at = 0; at < p.columns; at += WIDTH) {
            vec half[3 * 6], line[6];
            _Pragma("GCC unroll 1") for (int j = 0; j < 6; j++) {
                UNROLLED for (int i = 0; i < 6; i++)
                    line[i] = load(sums + (i * 6 + j) * plane + c * PANEL_WIDTH + at);
                weight_form_transposed(line, 1, half + j, 6);
            }
            UNROLLED for (int i = 0; i < 3; i++) {
                weight_form_transposed(half + i * 6, 1, line, 1);
                total += line[0] + line[1] + line[2];
                UNROLLED for (int j = 0; j < 3; j++)
                    store(taps + (c * 9 + i * 3 + j) * PANEL_WIDTH + at, line[j]);
            }
        }
    if (vector_sum_f32(total - total) != 0) job->is_spoilt = true;
    float *to = job->weight + (p.first * l->channels + first) * 9;
    store_turned(taps, channels * 9, p.columns, to, l->channels * 9, job->first_tile > 0);
    leave_room(room);
    return OPH_OK;
}
