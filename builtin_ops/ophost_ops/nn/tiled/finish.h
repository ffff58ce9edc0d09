/* Vectors along the channels, and the epilogue that is applied to them before they are stored. */
#include <math.h>

#include "../../common/matmul.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

enum { WIDTH = OPH_VECTOR_BYTES / sizeof(float), PANEL_WIDTH = matmul_width_f32 };

typedef float vec __attribute__((vector_size(OPH_VECTOR_BYTES)));
typedef int32_t mask __attribute__((vector_size(OPH_VECTOR_BYTES)));

OPH_INLINE int64_t whole_vectors(int64_t count) { return ceil_div(count, WIDTH) * WIDTH; }
OPH_INLINE vec load(const float *from) { return *(const vector_f32 *)from; }
OPH_INLINE void store(float *to, vec v) { *(vector_f32 *)to = v; }
OPH_INLINE vec splat(float value) { return value - (vec){0}; }
OPH_INLINE vec choose(mask first, vec a, vec b) {
    return (vec)(((mask)a & first) | ((mask)b & ~first));
}

/* Both keep a NaN in `v`. */
#if defined(__AVX512F__)
#define at_least _mm512_max_ps
#define at_most _mm512_min_ps
#elif defined(__AVX2__)
#define at_least _mm256_max_ps
#define at_most _mm256_min_ps
#elif defined(__x86_64__)
#define at_least _mm_max_ps
#define at_most _mm_min_ps
#elif defined(__aarch64__)
#define at_least vmaxq_f32
#define at_most vminq_f32
#else
OPH_INLINE vec at_least(vec low, vec v) { return choose(v < low, low, v); }
OPH_INLINE vec at_most(vec high, vec v) { return choose(v > high, high, v); }
#endif

/* Copy fewer floats than a vector holds. */
OPH_INLINE void copy_lanes(float *to, const float *from, int lanes) {
    UNROLLED for (int run = WIDTH / 2; run > 0; run /= 2)
        if (lanes & run) memcpy(to, from, run * sizeof(float)), to += run, from += run;
}

OPH_INLINE vec load_lanes(const float *from, int lanes) {
    if (lanes == WIDTH) return load(from);
    float some[WIDTH] = {0};
    copy_lanes(some, from, lanes);
    return load(some);
}

OPH_INLINE void store_lanes(float *to, vec v, int lanes) {
    if (lanes == WIDTH) return store(to, v);
    float all[WIDTH];
    store(all, v);
    copy_lanes(to, all, lanes);
}

/* out = clip(leaky(sum * scale + shift + residual, slope), low, high), by channel.
 * `terms` has the rows scale, shift and slope, each `pitch` floats long, of which the last 16 may
 * be read but mean nothing. `residual` may be null, and is laid out as `out` is. */
typedef struct {
    float *out;
    const float *residual, *terms;
    int64_t pitch;
    float low, high;
    bool has_slope;
} Epilogue;

/* Finish and store `count` pixels' vectors that start at `channel`. `pixels` are their offsets. */
OPH_INLINE void finish_lanes(int count, vec *v, const Epilogue *e, const int64_t *pixels,
                             int64_t channel, int lanes) {
    const float *terms = e->terms + channel;
    vec scale = load(terms), shift = load(terms + e->pitch);
    UNROLLED for (int i = 0; i < count; i++) v[i] = v[i] * scale + shift;
    if (e->residual) {
        const float *residual = e->residual + channel;
        UNROLLED for (int i = 0; i < count; i++) v[i] += load_lanes(residual + pixels[i], lanes);
    }
    if (e->has_slope) {
        vec slope = load(terms + 2 * e->pitch);
        UNROLLED for (int i = 0; i < count; i++) v[i] = choose(v[i] > 0, v[i], v[i] * slope);
    }
    if (e->low > -INFINITY) {
        vec low = splat(e->low);
        UNROLLED for (int i = 0; i < count; i++) v[i] = at_least(low, v[i]);
    }
    if (e->high < INFINITY) {
        vec high = splat(e->high);
        UNROLLED for (int i = 0; i < count; i++) v[i] = at_most(high, v[i]);
    }
    float *out = e->out + channel;
    UNROLLED for (int i = 0; i < count; i++) store_lanes(out + pixels[i], v[i], lanes);
}

static __attribute__((noinline)) void finish_edge(int count, vec *v, const Epilogue *e,
                                                  const int64_t *pixels, int64_t channel,
                                                  int lanes) {
    for (int i = 0; i < count; i++) finish_lanes(1, v + i, e, pixels + i, channel, lanes);
}

enum { MOST_FINISHED = 8 };

/* The same for the first `used` of `count` pixels, where `count` is a constant. */
OPH_INLINE void finish(int count, int used, vec *v, const Epilogue *e, const int64_t *pixels,
                       int64_t channel, int64_t channels_left) {
    if (used >= count && channels_left >= WIDTH)
        return finish_lanes(count, v, e, pixels, channel, WIDTH);
    vec spilled[MOST_FINISHED]; /* or `v` would live in memory on the usual path too */
    UNROLLED for (int i = 0; i < count; i++) spilled[i] = v[i];
    finish_edge(smaller(used, count), spilled, e, pixels, channel, smaller(channels_left, WIDTH));
}
