/* float32 convolution with the channels last, for the modules beside it, which work out every size.
 *
 * The tables of int64 are the structs of the headers. No output overlaps an input, but in
 * `map_channels`. `rooms` is `room_count` rows of `room_size` floats. It, packed weights and
 * transformed tiles have 16 floats to spare, so that they can start on a cache line.
 * A result's bits depend neither on how the work is split into tasks, nor on the threads. */
#include "finish.h"
#include "rooms.h"
#include "strip.h"
#include "weights.h"

#include "channelwise.h"
#include "direct.h"
#include "winograd.h"

OPH_INLINE float *aligned(const float *start) { return (float *)(((uintptr_t)start + 63) & -64); }

#define EPILOGUE(channels) (Epilogue){out, residual, terms, (channels) + 16, low, high, has_slope}

/* Tap `t` of the source becomes tap `slots[t]` of the packed weights. */
OPH_EXPORT int pack_weights(const int64_t *layer, const int64_t *slots, int is_transposed,
                            const float *weight, float *packed) {
    const Layer *l = (const Layer *)layer;
    Packing job = {l, slots, weight, aligned(packed), is_transposed};
    int64_t size = l->groups * l->filters * l->channels * l->taps;
    return oph_parallel_for(pack_panel, &job, l->groups * panel_count(l), size);
}

OPH_EXPORT int pad_images(const int64_t *padding, const float *in, float *out) {
    const Padding *p = (const Padding *)padding;
    int64_t lines = p->count * p->padded[0] * p->padded[1], size = p->padded[2] * p->channels;
    PaddingJob job = {p, in, out, lines, ceil_div(4096, size)};
    return oph_parallel_for(pad_lines, &job, ceil_div(lines, job.lines_per_task), lines * size);
}

OPH_EXPORT int convolve(const int64_t *sweep, const float *in, const float *packed,
                        const float *terms, const float *residual, float low, float high,
                        int has_slope, float *out) {
    const Sweep *s = (const Sweep *)sweep;
    return run_sweep(s, in, aligned(packed), EPILOGUE(s->layer.groups * s->layer.filters));
}

/* `parts` gets a gradient, as (filter, channel, tap), for each part of the pixels. */
OPH_EXPORT int correlate(const int64_t *sweep, const int64_t *split, const float *in,
                         int64_t in_size, const float *grad, float *parts, float *rooms,
                         int64_t room_count, int64_t room_size) {
    const Sweep *s = (const Sweep *)sweep;
    const Layer *l = &s->layer;
    CorrelationJob job = {s, (const Split *)split, in, in + in_size, grad, parts,
                          empty_rooms(aligned(rooms), room_count, room_size)};
    int64_t tasks = job.split->parts * l->groups * ceil_div(l->filters, job.split->filter_block) *
                    ceil_div(l->channels, job.split->channel_block);
    int64_t work = pixel_count(s) * l->groups * l->filters * l->channels * l->taps / 8;
    return oph_parallel_for(correlate_block, &job, tasks, work);
}

OPH_EXPORT int64_t panel_width(void) { return PANEL_WIDTH; }

/* Returns whether all results are finite. */
OPH_EXPORT int64_t convolve_tiles(const int64_t *tiling, const float *in, const float *packed,
                                  const float *terms, const float *residual, float low, float high,
                                  int has_slope, float *out, float *rooms,
                                  int64_t room_count, int64_t room_size) {
    const Tiling *t = (const Tiling *)tiling;
    const Layer *l = &t->layer;
    WinogradJob job = {t, in, aligned(packed), EPILOGUE(l->filters),
                       false, empty_rooms(aligned(rooms), room_count, room_size)};
    int64_t tiles = tile_count(t), blocks = ceil_div(tiles, t->tile_block);
    int64_t work = tiles * POINTS * l->channels * l->filters / 4;
    oph_parallel_for(convolve_panel, &job, blocks * panel_count(l), work);
    return !job.is_spoilt;
}

/* Returns whether all results are finite. `inputs` and `grads` hold one block of tiles each. */
OPH_EXPORT int64_t correlate_tiles(const int64_t *tiling, const float *in, const float *grad,
                                   float *weight, float *inputs, float *grads, float *rooms,
                                   int64_t room_count, int64_t room_size) {
    const Tiling *t = (const Tiling *)tiling;
    const Layer *l = &t->layer;
    WinogradGradientJob job = {t, in, grad, aligned(inputs), aligned(grads), weight, 0, 0, false,
                               empty_rooms(aligned(rooms), room_count, room_size)};
    int64_t tasks = ceil_div(l->channels, t->channel_block) * panel_count(l);
    for (; job.first_tile < tile_count(t); job.first_tile += job.tiles) {
        job.tiles = smaller(t->tile_block, tile_count(t) - job.first_tile);
        int64_t size = job.tiles * POINTS;
        oph_parallel_for(transform_both, &job, job.tiles, size * (l->channels + l->filters));
        oph_parallel_for(correlate_points, &job, tasks, size * l->channels * l->filters / 4);
    }
    return !job.is_spoilt;
}

/* `taps` is (tap, channel), and `zeros` has one for each channel. */
OPH_EXPORT int convolve_depthwise(const int64_t *depthwise, const float *in, const float *taps,
                                  const float *zeros, const float *terms, const float *residual,
                                  float low, float high, int has_slope, float *out) {
    const Depthwise *d = (const Depthwise *)depthwise;
    DepthwiseJob job = {d, in, taps, zeros, EPILOGUE(d->channels)};
    int64_t lines = d->count * d->y.out;
    return oph_parallel_for(filter_for(d), &job, lines, 4 * lines * d->x.out * d->channels);
}

/* The epilogue of `in` less the centres. */
OPH_EXPORT int map_channels(int64_t pixels, int64_t channels, const float *in, const float *terms,
                            const float *residual, float low, float high, int has_slope,
                            float *out) {
    Epilogue e = EPILOGUE(channels);
    AffineJob job = {in, terms + 3 * e.pitch, pixels, channels, 2 * ceil_div(2048, channels), e};
    return oph_parallel_for(map_pixels, &job, ceil_div(pixels, job.pixels_per_task), pixels * channels);
}
