/* Copies that rearrange: out of a strided view, and between an array and its parts.
 * Sizes and strides count bytes. No extent is 0, and source and target do not overlap. */
#include <string.h>

#include "../common/interleave.h"
#include "../common/loops.h"

enum {
    SHARE = 16384, /* the bytes of a task */
    LINE = 64,     /* the bytes of a cache line */
    MOST_PARTS = 8,
};

/* A run of `piece` to 2 * `piece` bytes is two moves that may overlap, and needs no call. */
#define MOVE_RUNS(piece, is_exact)                                                  \
    for (int64_t i = 0; i < count; i++, from += from_stride, to += to_stride) {     \
        memcpy(to, from, piece);                                                    \
        if (!(is_exact)) memcpy(to + bytes - (piece), from + bytes - (piece), piece); \
    }

static void move_runs(const char *restrict from, int64_t from_stride, char *restrict to,
                      int64_t to_stride, int64_t count, int64_t bytes) {
    if (bytes == 1) MOVE_RUNS(1, 1)
    else if (bytes == 2) MOVE_RUNS(2, 1)
    else if (bytes == 4) MOVE_RUNS(4, 1)
    else if (bytes == 8) MOVE_RUNS(8, 1)
    else if (bytes < 4) MOVE_RUNS(2, 0)
    else if (bytes < 8) MOVE_RUNS(4, 0)
    else if (bytes <= 16) MOVE_RUNS(8, 0)
    else if (bytes <= 32) MOVE_RUNS(16, 0)
    else if (bytes <= 64) MOVE_RUNS(32, 0)
    else if (bytes <= 128) MOVE_RUNS(64, 0)
    else MOVE_RUNS(bytes, 1)
}

typedef struct { int64_t extent, from, to; } Axis;

/* The last three axes are a tile's rows, its columns, and the bytes of a contiguous run. The
 * columns lie closest in the target, and the rows closest in the source. */
typedef struct {
    const char *from;
    char *to;
    const Axis *axes;
    int64_t rank, tile[3], tiles[3], total, tiles_per_task;
} Strided;

static void copy_tile(const Strided *job, int64_t index) {
    const char *from = job->from;
    char *to = job->to;
    const Axis *inner = job->axes + job->rank - 3, row = inner[0], column = inner[1];
    int64_t extents[3];
    for (int axis = 2; axis >= 0; axis--) {
        int64_t first = 0;
        if (job->tiles[axis] > 1)
            first = index % job->tiles[axis] * job->tile[axis], index /= job->tiles[axis];
        extents[axis] = smaller(job->tile[axis], inner[axis].extent - first);
        from += first * inner[axis].from, to += first * inner[axis].to;
    }
    for (const Axis *axis = inner - 1; index; index /= axis->extent, axis--)
        from += index % axis->extent * axis->from, to += index % axis->extent * axis->to;

    int64_t rows = extents[0], columns = extents[1], bytes = extents[2];
    int64_t places = (intptr_t)from | (intptr_t)to | column.from | row.to;
    if (bytes == 4 && row.from == 4 && column.to == 4 && places % 4 == 0) {
        /* A panel is a line wide, so that the lines it writes are finished while in the cache. */
        int64_t panel = columns <= 4 ? rows : LINE / 4;
        for (int64_t top = 0; top < rows; top += panel)
            transpose_any_float((const float *)from + top, column.from / 4,
                                (float *)(to + top * row.to), row.to / 4, columns,
                                smaller(panel, rows - top));
    } else if (columns >= 8 || columns >= rows) {
        for (int64_t i = 0; i < rows; i++)
            move_runs(from + i * row.from, column.from, to + i * row.to, column.to, columns, bytes);
    } else {
        for (int64_t i = 0; i < columns; i++)
            move_runs(from + i * column.from, row.from, to + i * column.to, row.to, rows, bytes);
    }
}

static int strided_task(void *closure, int64_t index) {
    const Strided *job = closure;
    int64_t first = index * job->tiles_per_task;
    for (int64_t i = first; i < smaller(first + job->tiles_per_task, job->total); i++)
        copy_tile(job, i);
    return OPH_OK;
}

/* `axes` has an extent, a stride in the source and a stride in the target for each of at least
 * three axes. */
OPH_EXPORT int copy_strided(const void *from, int64_t offset, void *to, const int64_t *axes,
                            int64_t rank) {
    Strided job = {(const char *)from + offset, to, (const Axis *)axes, rank};
    const Axis *inner = job.axes + rank - 3;
    /* Tiles are square, unless the axes are too short for that. */
    job.tile[2] = smaller(inner[2].extent, SHARE);
    int64_t runs = SHARE / job.tile[2];
    int64_t rows = smaller(inner[0].extent, ceil_div(4 * LINE, job.tile[2]));
    job.tile[1] = smaller(inner[1].extent, runs / rows > 16 ? runs / rows / 16 * 16 : runs / rows);
    rows = runs / job.tile[1];
    job.tile[0] = smaller(inner[0].extent, rows > 16 ? rows / 16 * 16 : rows);
    int64_t bytes = 1, tile_bytes = job.tile[0] * job.tile[1] * job.tile[2];
    job.total = 1;
    for (int64_t axis = 0; axis < rank; axis++) {
        int64_t extent = job.axes[axis].extent, within = axis - (rank - 3);
        job.total *= within < 0 ? extent : (job.tiles[within] = ceil_div(extent, job.tile[within]));
        bytes *= extent;
    }
    job.tiles_per_task = SHARE / tile_bytes;
    return oph_parallel_for(strided_task, &job, ceil_div(job.total, job.tiles_per_task), bytes / 4);
}

/* Each row of the whole is `pitch` bytes. Part i is its bytes from bounds[i] to bounds[i + 1]. */
typedef struct {
    char *whole, *parts[MOST_PARTS];
    const int64_t *bounds;
    int64_t count, rows, pitch;
    int is_split;
    int64_t height, across;
} Parts;

static int parts_task(void *closure, int64_t index) {
    const Parts *job = closure;
    int64_t top = index / job->across * job->height, rows = smaller(job->height, job->rows - top);
    int64_t left = job->bounds[0] + index % job->across * SHARE;
    for (int64_t i = 0; i < job->count; i++) {
        int64_t start = job->bounds[i], width = job->bounds[i + 1] - start;
        int64_t first = start > left ? start : left;
        int64_t bytes = smaller(start + width, left + SHARE) - first;
        if (bytes <= 0) continue;
        char *whole = job->whole + top * job->pitch + first;
        char *part = job->parts[i] + top * width + first - start;
        if (job->is_split) move_runs(whole, job->pitch, part, width, rows, bytes);
        else move_runs(part, width, whole, job->pitch, rows, bytes);
    }
    return OPH_OK;
}

static int move_parts(Parts job) {
    int64_t span = job.bounds[job.count] - job.bounds[0];
    job.height = ceil_div(SHARE, span), job.across = ceil_div(span, SHARE);
    return oph_parallel_for(parts_task, &job, ceil_div(job.rows, job.height) * job.across,
                            job.rows * span / 4);
}

OPH_EXPORT int join(void *whole, const int64_t *bounds, int64_t count, int64_t rows, int64_t pitch,
                    const void *a, const void *b, const void *c, const void *d, const void *e,
                    const void *f, const void *g, const void *h) {
    return move_parts((Parts){whole,
                              {(char *)a, (char *)b, (char *)c, (char *)d, (char *)e, (char *)f,
                               (char *)g, (char *)h},
                              bounds, count, rows, pitch, 0});
}

OPH_EXPORT int split(const void *whole, const int64_t *bounds, int64_t count, int64_t rows,
                     int64_t pitch, void *a, void *b, void *c, void *d, void *e, void *f, void *g,
                     void *h) {
    return move_parts(
        (Parts){(char *)whole, {a, b, c, d, e, f, g, h}, bounds, count, rows, pitch, 1});
}
