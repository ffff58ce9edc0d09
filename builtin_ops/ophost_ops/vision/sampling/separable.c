/* Resamples planes by one sparse matrix along their height and another along their width.
 *
 * Along the height, a row of the result is a weighted sum of whole rows, which vectorises. Along
 * the width, a group of rows is transposed, summed in the same way, and transposed back. That costs
 * more, so it is done on whichever side has fewer rows. Rows are counted through all the planes, so
 * small planes fill the vectors together, and a large one is shared between threads.
 *
 * Arrays are contiguous and do not overlap. No extent is 0. */
#include "sampling.h"

enum {
    GROUP = 32,            /* rows that are transposed together */
    TASK_ELEMENTS = 65536, /* read or written by a task, beyond which it takes fewer rows */
};

/* Element i of the result is the sum of weights[t] * source[sources[t]] for t from starts[i] up to
 * starts[i + 1]. The sources of each element rise. Without `starts`, the axis stays as it is. */
typedef struct {
    int64_t from, to;
    const int64_t *starts, *sources;
    const void *weights;
} Axis;

typedef struct {
    Axis y, x;
    const void *data;
    void *out;
    int64_t rows, task_rows; /* of the result */
} Job;

#define real float
#include "separable_task.h"

#define real double
#include "separable_task.h"

static Axis axis_of(int64_t from, int64_t to, const int64_t *table, const void *weights) {
    return (Axis){from, to, table, table ? table + to + 1 : NULL, weights};
}

/* A table holds an axis's `starts`, then its `sources`. At most one of the two is NULL. */
OPH_EXPORT int resample_planes(const void *data, void *out, int64_t element_bytes, int64_t planes,
                               int64_t height, int64_t new_height, const int64_t *y_table,
                               const void *y_weights, int64_t width, int64_t new_width,
                               const int64_t *x_table, const void *x_weights) {
    Job job = {axis_of(height, new_height, y_table, y_weights),
               axis_of(width, new_width, x_table, x_weights), data, out, planes * new_height, 0};
    int64_t work = planes * (height * width + new_height * new_width);
    int64_t affordable = ceil_div(TASK_ELEMENTS, work / job.rows);
    int single = element_bytes == sizeof(float);
    oph_task run;
    if (new_height > height) {
        /* Two rows of the group are left for the neighbours at its ends. */
        job.task_rows = smaller((GROUP - 2) * new_height / height, larger(affordable, GROUP));
        run = single ? width_first_float : width_first_double;
    } else {
        job.task_rows = job.rows >= 8 * GROUP ? GROUP : smaller(affordable, GROUP);
        run = single ? height_first_float : height_first_double;
    }
    return oph_parallel_for(run, &job, ceil_div(job.rows, job.task_rows), work);
}
