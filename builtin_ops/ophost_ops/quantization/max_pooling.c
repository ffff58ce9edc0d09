/* Max pooling of 8-bit images with channels last. Every window must touch the image. */
#include "ophost.h"

typedef struct {
    int64_t extent, kernel, stride, pad, out;
} Axis;

typedef struct {
    int64_t images, channels, flip; /* a byte ^ flip is ordered as an unsigned one */
    Axis y, x;
} Geometry;

typedef struct {
    const Geometry *geometry;
    const uint8_t *data;
    uint8_t *out;
} Job;

typedef struct {
    int64_t begin, end;
} Cells;

OPH_INLINE Cells cells_of(Axis axis, int64_t window) {
    const int64_t begin = window * axis.stride - axis.pad, end = begin + axis.kernel;
    return (Cells){begin > 0 ? begin : 0, end < axis.extent ? end : axis.extent};
}

/* `count` channels, at most a vector's, of one window. The compiler vectorises the lanes. */
OPH_INLINE void pool_channels(const uint8_t *restrict image, Geometry g, Cells ys, Cells xs,
                              int64_t count, uint8_t *restrict out) {
    const uint8_t flip = g.flip;
    uint8_t best[OPH_VECTOR_BYTES] = {0};
    for (int64_t y = ys.begin; y < ys.end; y++) {
        for (int64_t x = xs.begin; x < xs.end; x++) {
            const uint8_t *pixel = image + (y * g.x.extent + x) * g.channels;
            _Pragma("GCC unroll 1") for (int64_t c = 0; c < count; c++) {
                const uint8_t level = pixel[c] ^ flip;
                best[c] = level > best[c] ? level : best[c];
            }
        }
    }
    for (int64_t c = 0; c < count; c++) out[c] = best[c] ^ flip;
}

static int pool_row(void *closure, int64_t row) {
    const Job *job = closure;
    const Geometry g = *job->geometry;
    const uint8_t *image = job->data + row / g.y.out * g.y.extent * g.x.extent * g.channels;
    const Cells ys = cells_of(g.y, row % g.y.out);
    for (int64_t x = 0; x < g.x.out; x++) {
        const Cells xs = cells_of(g.x, x);
        uint8_t *out = job->out + (row * g.x.out + x) * g.channels;
        int64_t c = 0;
        for (; c + OPH_VECTOR_BYTES <= g.channels; c += OPH_VECTOR_BYTES)
            pool_channels(image + c, g, ys, xs, OPH_VECTOR_BYTES, out + c);
        if (c < g.channels) pool_channels(image + c, g, ys, xs, g.channels - c, out + c);
    }
    return OPH_OK;
}

OPH_EXPORT int max_pool(const int64_t *table, const void *data, void *out) {
    const Geometry *g = (const Geometry *)table;
    const int64_t work = g->images * g->y.extent * g->x.extent * g->channels / 4;
    return oph_parallel_for(pool_row, &(Job){g, data, out}, g->images * g->y.out, work);
}
