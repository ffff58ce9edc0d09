/* Deformable convolution of one band: `count` output positions from `start`, in `images` images.
 *
 * sizes            the fields of `Sizes`
 * planes           the data as (image, block, pixel, channel), and 64 readable bytes after it
 * pixels, shares   (image, deformable group, tap, count, 4): each point's neighbours, and how much
 *                  of each it takes. The pixel -1 is absent
 * weight, bias, out, grad   as the operator has them, from the band's first image on
 *
 * All `void` arrays are float, or all double. See `geometry.py` for blocks, chunks and parts. */
#include <stdlib.h>

#include "../../common/matmul.h"

typedef struct {
    int64_t itemsize, channels, pixels, filters, positions, taps, groups, deformable_groups;
    int64_t block, chunk, strip, data_parts, weight_parts;
} Sizes;

typedef struct {
    Sizes s;
    int64_t images, start, count;
    const void *planes;
    const int32_t *pixels;
    const void *shares, *weight, *bias, *grad;
    void *out, *d_planes, *dots, *d_weight;
    int64_t chunks;
    int64_t width;      /* forward: the positions of a task */
    int64_t data_tasks; /* backward: how many tasks come before those of the weight */
} Job;

typedef struct {
    int64_t begin, end;
} Range;

enum { WIDEST_CHUNK = 256, ENOUGH_TASKS = 12 };

OPH_INLINE int64_t length(Range r) { return r.end - r.begin; }

/* Piece `index` of those of `size` that cover `total`. */
OPH_INLINE Range piece(int64_t index, int64_t size, int64_t total) {
    return (Range){index * size, smaller((index + 1) * size, total)};
}

/* One of `parts` nearly equal parts of `total`. */
OPH_INLINE Range part_of(int64_t part, int64_t parts, int64_t total) {
    return (Range){total * part / parts, total * (part + 1) / parts};
}

/* What piece `index` of those of `size` has in common with a range. */
OPH_INLINE Range overlap(Range r, int64_t index, int64_t size) {
    return (Range){index * size > r.begin ? index * size : r.begin,
                   smaller((index + 1) * size, r.end)};
}

/* Where a band's position is, for the first filter, in `out` or `grad`. */
OPH_INLINE int64_t output_start(const Job *job, int64_t image, int64_t position) {
    return image * job->s.filters * job->s.positions + job->start + position;
}

/* Where the first pixel's value for a channel is in `planes`. */
OPH_INLINE int64_t plane_start(const Sizes *s, int64_t image, int64_t channel) {
    int64_t within = channel % s->block;
    return (image * s->channels + channel - within) * s->pixels + within;
}

/* Where the first tap's point is, in an array of (image, `rows`, tap, count, 4). */
OPH_INLINE int64_t point_start(const Job *job, int64_t image, int64_t row, int64_t rows,
                               int64_t position) {
    return 4 * ((image * rows + row) * job->s.taps * job->count + position);
}

/* What one group multiplies, of a chunk's columns. */
typedef struct {
    int64_t first_filter, filters;
    int64_t first_row, rows;           /* of the columns */
    int64_t first_weight, weight_step; /* a matrix of (filters, rows) */
} Product;

/* List a product for each group that has channels in the chunk, and return their number. */
static int64_t products_of(const Sizes *s, Range chunk, Product *products) {
    int64_t channels = s->channels / s->groups, filters = s->filters / s->groups, count = 0;
    for (int64_t group = chunk.begin / channels; group * channels < chunk.end; group++) {
        Range run = overlap(chunk, group, channels);
        products[count++] = (Product){
            .first_filter = group * filters,
            .filters = filters,
            .first_row = (run.begin - chunk.begin) * s->taps,
            .rows = length(run) * s->taps,
            .first_weight = (group * (filters - 1) * channels + run.begin) * s->taps,
            .weight_step = channels * s->taps,
        };
    }
    return count;
}

/* Room for a chunk's columns at `width` positions. */
static void *new_columns(const Sizes *s, int64_t width) {
    int64_t bytes = smaller(s->chunk, s->channels) * s->taps * width * s->itemsize;
    return aligned_alloc(64, (size_t)ceil_div(bytes, 64) * 64);
}

#define REAL float
#define REAL_BYTES 4
#define TYPED(name) name##_f32
#include "deformable_columns.h"
#include "deformable_tasks.h"
#undef REAL
#undef REAL_BYTES
#undef TYPED

#define REAL double
#define REAL_BYTES 8
#define TYPED(name) name##_f64
#include "deformable_columns.h"
#include "deformable_tasks.h"

static Job new_job(const int64_t *sizes, int64_t images, int64_t start, int64_t count,
                   const void *planes, const int32_t *pixels, const void *shares,
                   const void *weight) {
    Job job = {.images = images, .start = start, .count = count, .planes = planes,
               .pixels = pixels, .shares = shares, .weight = weight};
    memcpy(&job.s, sizes, sizeof job.s);
    job.chunks = ceil_div(job.s.channels, job.s.chunk);
    return job;
}

static int64_t work_of(const Job *job) {
    const Sizes *s = &job->s;
    int64_t samples = job->images * job->count * s->taps * (s->channels + 4 * s->deformable_groups);
    return samples * (2 + s->filters / s->groups / 4);
}

/* Write the band's part of `out`. `bias` may be null. */
OPH_EXPORT int forward(const int64_t *sizes, int64_t images, int64_t start, int64_t count,
                       const void *planes, const int32_t *pixels, const void *shares,
                       const void *weight, const void *bias, void *out) {
    Job job = new_job(sizes, images, start, count, planes, pixels, shares, weight);
    bool single = job.s.itemsize == 4;
    int64_t panel = single ? matmul_width_f32 : matmul_width_f64;
    job.bias = bias, job.out = out, job.width = job.s.strip;
    /* A wide task fetches the weights less often, but a small map needs narrow ones to share. */
    while (job.width > panel && images * ceil_div(count, job.width) < ENOUGH_TASKS)
        job.width -= panel;
    return oph_parallel_for(single ? forward_task_f32 : forward_task_f64, &job,
                            images * ceil_div(count, job.width), work_of(&job));
}

/* Each of the results may be null.
 *
 * d_planes   (data part, then as `planes`), added to
 * d_weight   (weight part, then as `weight`), added to
 * dots       (image, slot, tap, count, 4), written: the gradient of `shares` from the channels
 *            that chunk i and deformable group j have in common is in slot i + j */
OPH_EXPORT int backward(const int64_t *sizes, int64_t images, int64_t start, int64_t count,
                        const void *planes, const int32_t *pixels, const void *shares,
                        const void *weight, const void *grad, void *d_planes, void *d_weight,
                        void *dots) {
    Job job = new_job(sizes, images, start, count, planes, pixels, shares, weight);
    job.grad = grad, job.d_planes = d_planes, job.d_weight = d_weight, job.dots = dots;
    job.data_tasks = d_planes || dots ? images * job.chunks * job.s.data_parts : 0;
    int64_t weight_tasks = d_weight ? job.chunks * job.s.weight_parts : 0;
    return oph_parallel_for(job.s.itemsize == 4 ? backward_task_f32 : backward_task_f64, &job,
                            job.data_tasks + weight_tasks, 2 * work_of(&job));
}
