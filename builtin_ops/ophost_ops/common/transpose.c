/* Transposes each of `count` contiguous matrices of 4-byte or 8-byte elements.
 * Any extent may be 0. `from` and `to` must not overlap. No allocation, no state. */
#include "interleave.h"
#include "loops.h"

enum {
    TILE_ELEMENTS = 4096, /* a task's share */
    LINE = 16,            /* floats in a cache line */
};

typedef struct {
    const void *from;
    void *to;
    int64_t element_bytes, rows, columns, tile_rows, tile_columns, tiles_down, tiles_across;
} Job;

/* A panel is a line wide, so the lines that it writes are few and are finished before they leave
 * the cache, even where the stride is a power of two. */
static int transpose_tile(void *closure, int64_t index) {
    const Job *job = closure;
    int64_t rows = job->rows, columns = job->columns;
    int64_t top = index % job->tiles_down * job->tile_rows;
    int64_t first = index / job->tiles_down % job->tiles_across * job->tile_columns;
    int64_t matrix = index / job->tiles_down / job->tiles_across * rows * columns;
    int64_t height = smaller(job->tile_rows, rows - top);
    int64_t end = smaller(first + job->tile_columns, columns);
    int64_t panel = rows <= 4 ? job->tile_columns : LINE; /* a few rows write a single stream */
    for (int64_t left = first; left < end; left += panel) {
        int64_t from = matrix + top * columns + left, to = matrix + left * rows + top;
        int64_t width = smaller(panel, end - left);
        if (job->element_bytes == sizeof(float))
            transpose_any_float((const float *)job->from + from, columns, (float *)job->to + to,
                                rows, height, width);
        else
            transpose_double((const double *)job->from + from, columns, (double *)job->to + to,
                             rows, height, width);
    }
    return OPH_OK;
}

OPH_EXPORT int transpose_matrices(const void *from, void *to, int64_t element_bytes, int64_t count,
                                  int64_t rows, int64_t columns) {
    if (!count || !rows || !columns) return OPH_OK;
    Job job = {.from = from, .to = to, .element_bytes = element_bytes, .rows = rows,
               .columns = columns};
    /* Tiles are square, unless the matrix is too narrow or too flat for that. */
    job.tile_rows = smaller(rows, TILE_ELEMENTS / smaller(columns, 4 * LINE) / LINE * LINE);
    job.tile_columns = (TILE_ELEMENTS / job.tile_rows + LINE - 1) / LINE * LINE;
    job.tiles_down = (rows + job.tile_rows - 1) / job.tile_rows;
    job.tiles_across = (columns + job.tile_columns - 1) / job.tile_columns;
    int64_t tiles = count * job.tiles_down * job.tiles_across;
    return oph_parallel_for(transpose_tile, &job, tiles, count * rows * columns);
}
