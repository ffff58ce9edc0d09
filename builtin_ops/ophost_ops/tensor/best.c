/* The positions of the best `count` elements of each contiguous line, best first.
 * Of equal elements the earlier is better, and NaN is worst. 1 <= count <= length. */
#include "ophost.h"

enum { SHARE = 4096 }; /* the elements of a task, if a line fits in that */

typedef struct {
    const void *data;
    int64_t *positions;
    int64_t item_bytes, lines, length, count, lines_per_task;
    double sign; /* of an element, in its score */
} Job;

typedef struct { const void *data; int is_double; double sign; } Line;

OPH_INLINE double score(Line line, int64_t at) {
    return line.sign * (line.is_double ? ((const double *)line.data)[at]
                                       : ((const float *)line.data)[at]);
}

OPH_INLINE int is_worse(Line line, int64_t one, int64_t other) {
    double a = score(line, one), b = score(line, other);
    if (__builtin_expect(a != a || b != b, 0)) return a != a && (b == b || one > other);
    return (a < b) | ((a == b) & (one > other));
}

/* Put `position` at `hole` or below it, in a heap whose root is the worst. */
OPH_INLINE void sift(Line line, int64_t *heap, int64_t size, int64_t hole, int64_t position) {
    for (int64_t child; (child = 2 * hole + 1) < size; hole = child) {
        if (child + 1 < size) child += is_worse(line, heap[child + 1], heap[child]);
        if (!is_worse(line, heap[child], position)) break;
        heap[hole] = heap[child];
    }
    heap[hole] = position;
}

OPH_INLINE void select_from(Line line, int64_t length, int64_t *heap, int64_t count) {
    for (int64_t i = count - 1; i >= 0; i--) sift(line, heap, count, i, i);
    double bar = score(line, heap[0]);
    for (int64_t i = count; i < length; i++) {
        double own = score(line, i);
        if (__builtin_expect(own <= bar, 1) || own != own) continue;
        sift(line, heap, count, 0, i);
        bar = score(line, heap[0]);
    }
    for (int64_t size = count - 1; size; size--) {
        int64_t last = heap[size];
        heap[size] = heap[0];
        sift(line, heap, size, 0, last);
    }
}

static int best_task(void *closure, int64_t index) {
    const Job job = *(Job *)closure;
    int64_t first = index * job.lines_per_task;
    for (int64_t i = first; i < first + job.lines_per_task && i < job.lines; i++) {
        const char *data = (const char *)job.data + i * job.length * job.item_bytes;
        int64_t *heap = job.positions + i * job.count;
        if (job.item_bytes == 8)
            select_from((Line){data, 1, job.sign}, job.length, heap, job.count);
        else select_from((Line){data, 0, job.sign}, job.length, heap, job.count);
    }
    return OPH_OK;
}

OPH_EXPORT int best(const void *data, int64_t item_bytes, int64_t *positions, int64_t lines,
                    int64_t length, int64_t count, int is_ascending) {
    int64_t each = SHARE / length + 1;
    Job job = {data, positions, item_bytes, lines, length, count, each, is_ascending ? -1 : 1};
    return oph_parallel_for(best_task, &job, (lines + each - 1) / each, 4 * lines * length);
}
