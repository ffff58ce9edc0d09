/* From contiguous float32 or float64 indices to positions. A fraction is truncated. */
#include "ophost.h"

enum { SHARE = 16384 }; /* the bytes that a task writes, if a row fits in that */

OPH_INLINE double index_at(const void *indices, int64_t index_bytes, int64_t at) {
    return index_bytes == 8 ? ((const double *)indices)[at] : ((const float *)indices)[at];
}

/* The nearest positions below `extent`, which is not 0. NaN gives 0. */
OPH_EXPORT int clip(const void *indices, int64_t index_bytes, int64_t *positions, int64_t count,
                    int64_t extent) {
    for (int64_t i = 0; i < count; i++) {
        double index = index_at(indices, index_bytes, i);
        positions[i] = index >= extent ? extent - 1 : index > 0 ? (int64_t)index : 0;
    }
    return OPH_OK;
}

/* One row of `count` indices for each of `rank` extents. Negative ones count from the end.
 * If any is out of range, the first position is -1. */
OPH_EXPORT int join(const void *indices, int64_t index_bytes, int64_t *positions, int64_t count,
                    const int64_t *extents, int64_t rank) {
    for (int64_t axis = 0; axis < rank; axis++) {
        int64_t extent = extents[axis];
        for (int64_t i = 0; i < count; i++) {
            double index = index_at(indices, index_bytes, axis * count + i);
            if (!(index > -extent - 1 && index < extent && extent))
                return positions[0] = -1, OPH_OK;
            int64_t whole = index;
            positions[i] = (axis ? positions[i] * extent : 0) + whole + (whole < 0) * extent;
        }
    }
    return OPH_OK;
}

typedef struct {
    const void *indices, *values;
    void *out;
    int64_t index_bytes, item_bytes, rows, depth, rows_per_task;
} Marks;

#define MARK(type)                                                                      \
    {                                                                                   \
        type *out = job.out, on = ((type *)job.values)[0], off = ((type *)job.values)[1]; \
        for (int64_t i = first * job.depth; i < end * job.depth; i++) out[i] = off;     \
        for (int64_t row = first; row < end; row++) {                                   \
            double index = index_at(job.indices, job.index_bytes, row);                 \
            if (index > -1 && index < job.depth) out[row * job.depth + (int64_t)index] = on; \
        }                                                                               \
    }

static int mark_task(void *closure, int64_t task) {
    const Marks job = *(Marks *)closure;
    int64_t first = task * job.rows_per_task;
    int64_t end = first + job.rows_per_task < job.rows ? first + job.rows_per_task : job.rows;
    if (job.item_bytes == 1) MARK(uint8_t)
    else if (job.item_bytes == 2) MARK(uint16_t)
    else if (job.item_bytes == 4) MARK(uint32_t)
    else MARK(uint64_t)
    return OPH_OK;
}

/* Fill (rows, depth) with the second of `values`, but for the first at each row's index. */
OPH_EXPORT int mark(const void *indices, int64_t index_bytes, void *out, const void *values,
                    int64_t item_bytes, int64_t rows, int64_t depth) {
    int64_t each = SHARE / (depth * item_bytes + 1) + 1;
    Marks job = {indices, values, out, index_bytes, item_bytes, rows, depth, each};
    return oph_parallel_for(mark_task, &job, (rows + each - 1) / each, rows * depth);
}
