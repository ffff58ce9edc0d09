/* float32 convolution with the channels last, for the modules beside it, which work out every size.
 *
 * The tables of int64 are the structs here and in the headers. No output overlaps an input, but for
 * an epilogue alone. `rooms` is `room_count` rows of `room_size` floats. It, `scratch`, packed
 * weights and transformed tiles have 16 floats to spare, so that they can start on a cache line.
 * A result's bits depend neither on how the work is split into tasks, nor on the threads. */
#include <stdlib.h>

#include "finish.h"
#include "rooms.h"
#include "strip.h"
#include "weights.h"
#include "zeros.h"

#include "channelwise.h"
#include "direct.h"
#include "winograd.h"

OPH_INLINE float *aligned(const float *start) { return (float *)(((uintptr_t)start + 63) & -64); }

/* Tap `t` of the source becomes tap `slots[t]` of the packed weights. */
OPH_EXPORT int pack_weights(const int64_t *layer, const int64_t *slots, int is_transposed,
                            const float *weight, float *packed) {
    const Layer *l = (const Layer *)layer;
    Packing job = {l, slots, weight, aligned(packed), is_transposed};
    job.packed[packed_size(l)] = 0;
    int64_t size = l->groups * l->filters * l->channels * l->taps;
    return oph_parallel_for(pack_panel, &job, l->groups * panel_count(l), size);
}

OPH_EXPORT int pad_images(const int64_t *padding, const float *in, float *out) {
    return run_padding((const Padding *)padding, in, out);
}

/* The start of a layer's table. Each `_at` is an index in it, or 0 where there is no such part. */
typedef struct {
    int64_t out_channels, padded_size, room_size;
    int64_t mapped_pixels_at, depthwise_at, tiling_at, padding_at, sweep_count, sweeps_at[];
} Route;

#define PART(type, at) ((const type *)((const int64_t *)route + (at)))

static int run_direct(const Route *route, const float *in, const float *packed, Epilogue e,
                      float *padded) {
    if (route->padding_at) run_padding(PART(Padding, route->padding_at), in, padded), in = padded;
    for (int64_t i = 0; i < route->sweep_count; i++)
        run_sweep(PART(Sweep, route->sweeps_at[i]), in, packed, e);
    return OPH_OK;
}

/* `scratch` is `room_count` rooms for Winograd's method, and otherwise holds the padded images. */
OPH_EXPORT int run_layer(const int64_t *layer, const float *in, const float *packed,
                         const float *terms, const float *residual, float low, float high,
                         int has_slope, float *out, float *scratch, int64_t room_count) {
    const Route *route = (const Route *)layer;
    Epilogue e = {out, residual, terms, route->out_channels + 16, low, high, has_slope};
    packed = aligned(packed), scratch = aligned(scratch);
    if (route->mapped_pixels_at)
        return run_map(*PART(int64_t, route->mapped_pixels_at), route->out_channels, in, e);
    if (route->depthwise_at)
        return run_depthwise(PART(Depthwise, route->depthwise_at), in, packed, e, scratch);
    if (!route->tiling_at) return run_direct(route, in, packed, e, scratch);

    Rooms rooms = empty_rooms(scratch, room_count, route->room_size);
    if (run_winograd(PART(Tiling, route->tiling_at), in, packed, e, rooms)) return OPH_OK;
    float *padded = malloc((route->padded_size + 1) * sizeof(float));
    int status = padded ? run_direct(route, in, packed, e, padded) : OPH_NO_MEMORY;
    free(padded);
    return status;
}

/* So many floats past one of the `addresses` of `run_layers`. */
typedef struct {
    int64_t base, offset;
} Place;

typedef struct {
    int64_t route_at, has_slope;
    Place in, packed, terms, residual, out, scratch;
} Step;

/* `script` starts with a step for each layer. `limits` has each one's low and high. */
OPH_EXPORT int run_layers(const int64_t *script, int64_t count, const float *limits,
                          const uint64_t *addresses, int64_t room_count) {
#define AT(place) ((float *)(uintptr_t)(addresses[s->place.base] + s->place.offset * sizeof(float)))
    int status = OPH_OK;
    for (const Step *s = (const Step *)script; count-- && status == OPH_OK; s++, limits += 2)
        status = run_layer(script + s->route_at, AT(in), AT(packed), AT(terms), AT(residual),
                           limits[0], limits[1], s->has_slope, AT(out), AT(scratch), room_count);
    return status;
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
