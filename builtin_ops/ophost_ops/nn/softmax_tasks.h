/* The softmax of (outer, classes, inner) arrays along the classes, and its gradient.
 * The arrays are contiguous, not empty, and do not overlap. Long rows are done where they lie.
 * Anything else is copied to a tile that has a row for each class, so that few classes or few
 * inner positions still fill the vectors. */
#include <stdlib.h>
#include <string.h>

#include "../common/interleave.h"
#include "../common/loops.h"
#include "../common/real_vector.h"

#include "softmax_rows.h"
#include "softmax_columns.h"

enum {
    TILE = 2048,       /* elements; two tiles stay in the first cache */
    SHORTEST_ROW = 96, /* below this, a row mostly waits for its maximum and its sum */
    EXP_WORK = 4,      /* an exponential costs about as much as this many plain operations */
};

typedef struct {
    const real *source; /* the data, or the incoming gradient */
    const real *output; /* NULL in the forward pass */
    real *result;
    const int64_t *lengths; /* NULL, or how many classes of each row take part. Needs inner == 1 */
    int64_t outer, classes, inner;
    real scale;
    int is_log;
    int64_t share; /* the rows or the columns of a task */
} Job;

#if REAL_BYTES == 4
#define transpose_real transpose_any_float
#else
#define transpose_real transpose_double
#endif

OPH_INLINE void copy_rows(const real *restrict from, int64_t from_stride, real *restrict to,
                          int64_t to_stride, int64_t rows, int64_t width) {
    for (int64_t row = 0; row < rows; row++, from += from_stride, to += to_stride) {
        if (width < LANES) {
            for (int64_t i = 0; i < width; i++) to[i] = from[i];
            continue;
        }
        for (int64_t i = 0; i < width; i += LANES) {
            int64_t at = smaller(i, width - LANES);
            AT(to + at) = AT(from + at);
        }
    }
}

/* Columns count the (outer, inner) positions. */
typedef struct { int64_t first, width, classes, pitch; } Span;

static void move_tile(const Job *job, Span span, real *array, real *tile, int is_store) {
    int64_t inner = job->inner, classes = job->classes;
    if (inner == 1) {
        real *rows = array + span.first * classes;
        if (is_store) transpose_real(tile, span.pitch, rows, classes, span.classes, span.width);
        else transpose_real(rows, classes, tile, span.pitch, span.width, span.classes);
        return;
    }
    int64_t outer = span.first / inner, left = span.first % inner;
    for (int64_t done = 0, run; done < span.width; done += run, outer++, left = 0) {
        real *corner = array + outer * classes * inner + left;
        run = smaller(inner - left, span.width - done);
        if (is_store) copy_rows(tile + done, span.pitch, corner, inner, classes, run);
        else copy_rows(corner, inner, tile + done, span.pitch, classes, run);
    }
}

static int through_tiles(const Job *job, int64_t first, int64_t width, int64_t classes) {
    int64_t pitch = (width + STRIDE - 1) / STRIDE * STRIDE, size = classes * pitch;
    _Alignas(64) real nearby[4 * TILE];
    real *a = size <= 2 * TILE ? nearby : aligned_alloc(64, 2 * size * sizeof(real));
    if (!a) return OPH_NO_MEMORY;
    real *b = a + size;
    if (width < pitch) memset(a, 0, 2 * size * sizeof(real));
    Span span = {first, width, classes, pitch};
    move_tile(job, span, (real *)job->source, a, 0);
    if (job->output) move_tile(job, span, (real *)job->output, b, 0);
    for (int64_t i = 0; i < pitch; i += STRIDE) {
        if (!job->output) softmax_columns(a + i, b + i, classes, pitch, job->scale, job->is_log);
        else if (job->is_log) gradient_columns(a + i, b + i, classes, pitch, job->scale, 1);
        else gradient_columns(a + i, b + i, classes, pitch, job->scale, 0);
    }
    move_tile(job, span, job->result, b, 1);
    if (a != nearby) free(a);
    return OPH_OK;
}

static int columns_task(void *closure, int64_t index) {
    const Job *job = closure;
    int64_t first = index * job->share;
    return through_tiles(job, first, smaller(job->share, job->outer * job->inner - first),
                         job->classes);
}

static int rows_task(void *closure, int64_t index) {
    const Job job = *(Job *)closure;
    int64_t end = smaller((index + 1) * job.share, job.outer);
    for (int64_t row = index * job.share; row < end; row++) {
        int64_t at = row * job.classes, live = job.lengths ? job.lengths[row] : job.classes;
        const real *source = job.source + at;
        real *result = job.result + at;
        if (live < job.classes) memset(result + live, 0, (job.classes - live) * sizeof(real));
        if (live == 0) continue;
        if (live < LANES) through_tiles(&job, row, 1, live); /* too small to allocate */
        else if (!job.output) softmax_row(source, result, live, job.scale, job.is_log);
        else if (job.is_log) gradient_row(source, job.output + at, result, live, job.scale, 1);
        else gradient_row(source, job.output + at, result, live, job.scale, 0);
    }
    return OPH_OK;
}

static int run_softmax(Job job) {
    int64_t columns = job.outer * job.inner, fitting = TILE / job.classes;
    int by_rows = job.inner == 1 && (job.lengths || job.classes >= SHORTEST_ROW);
    job.share = by_rows ? fitting + 1 : fitting < STRIDE ? STRIDE : fitting / STRIDE * STRIDE;
    return oph_parallel_for(by_rows ? rows_task : columns_task, &job,
                            (columns + job.share - 1) / job.share,
                            columns * job.classes * EXP_WORK);
}
