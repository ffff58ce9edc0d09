/* Moves and sums the rows of a table. Every index but an id has been checked by the caller.
 * Arrays are contiguous and do not overlap. Any count may be 0. No allocation, no state. */
#include <string.h>

#include "../common/loops.h"

enum {
    LINE = 64,            /* bytes in a cache line */
    AHEAD = 12,           /* how many rows ahead to fetch */
    CACHED = 1 << 19,     /* bytes of a table that are likely to be near already */
    TASK_BYTES = 1 << 15, /* roughly what one task reads */
    MOVED = 8,            /* bytes that count as one operation: a small batch stays on one core */
    MOST_DIGIT_BITS = 11,
};

enum { IDS_INT32, IDS_INT64, IDS_FLOAT32, IDS_FLOAT64 }; /* a `kind` of ids */

/* Further than 8 lines, the processor's own prefetcher has taken over. */
OPH_INLINE void fetch(const char *row, int64_t bytes) {
    bytes = smaller(bytes, 8 * LINE);
    for (int64_t at = 0; at < bytes; at += LINE) __builtin_prefetch(row + at);
    __builtin_prefetch(row + bytes - 1);
}

typedef struct {
    char *table, *packed;
    const int64_t *rows;
    int64_t count, row_bytes, height, is_scatter;
} Move;

static int move_block(void *closure, int64_t block) {
    const Move job = *(Move *)closure;
    int64_t first = block * job.height, end = smaller(first + job.height, job.count);
    for (int64_t i = first - AHEAD; i < end; i++) {
        if (i + AHEAD < end && job.rows[i + AHEAD] >= 0)
            fetch(job.table + job.rows[i + AHEAD] * job.row_bytes, job.row_bytes);
        if (i < first) continue;
        char *packed = job.packed + i * job.row_bytes;
        if (job.rows[i] < 0)
            memset(packed, 0, job.row_bytes);
        else if (job.is_scatter)
            memcpy(job.table + job.rows[i] * job.row_bytes, packed, job.row_bytes);
        else if (job.row_bytes == LINE) /* for which a call of memcpy costs more than the copy */
            memcpy(packed, job.table + job.rows[i] * LINE, LINE);
        else
            memcpy(packed, job.table + job.rows[i] * job.row_bytes, job.row_bytes);
    }
    return OPH_OK;
}

/* `job` may be the first member of the task's closure. */
static int move(oph_task task, Move *job) {
    if (!job->row_bytes) return OPH_OK;
    job->height = TASK_BYTES / (job->row_bytes + LINE) + 1;
    int64_t blocks = (job->count + job->height - 1) / job->height;
    return oph_parallel_for(task, job, blocks, job->count * (job->row_bytes + LINE) / MOVED);
}

/* packed[i] = table[rows[i]], or zeros where rows[i] is negative. */
OPH_EXPORT int gather_rows(const void *table, const int64_t *rows, void *packed, int64_t count,
                           int64_t row_bytes) {
    return move(move_block, &(Move){(char *)table, packed, rows, count, row_bytes});
}

/* table[rows[i]] = packed[i]. No row is negative or repeated. */
OPH_EXPORT int scatter_rows(void *table, const int64_t *rows, const void *packed, int64_t count,
                            int64_t row_bytes) {
    return move(move_block, &(Move){table, (char *)packed, rows, count, row_bytes,
                                    .is_scatter = 1});
}

typedef struct {
    int64_t key, place;
} Pair;

/* Sorts the places of `count` keys in [0, bound) by key, stably, into `order`. Group g has the key
 * distinct[g], and runs from starts[g] to starts[g + 1]. Returns the number of groups.
 * `scratch` has 4 * count elements. The time does not depend on `bound` but for its digits. */
OPH_EXPORT int64_t group_keys(const int64_t *keys, int64_t count, int64_t bound, int64_t *order,
                              int64_t *distinct, int64_t *starts, int64_t *scratch) {
    Pair *from = (Pair *)scratch, *to = from + count;
    int bits = 1, most = count < 2048 ? 8 : MOST_DIGIT_BITS;
    while (bits < 63 && (bound - 1) >> bits > 0) bits++;
    int passes = (bits + most - 1) / most, digit = (bits + passes - 1) / passes;
    int64_t mask = (1 << digit) - 1, next[1 << MOST_DIGIT_BITS];
    for (int64_t i = 0; i < count; i++) from[i] = (Pair){keys[i], i};
    for (int shift = 0; shift < bits; shift += digit) {
        memset(next, 0, (mask + 1) * sizeof *next);
        for (int64_t i = 0; i < count; i++) next[keys[i] >> shift & mask]++;
        for (int64_t value = 0, start = 0; value <= mask; value++) {
            int64_t size = next[value];
            next[value] = start;
            start += size;
        }
        for (int64_t i = 0; i < count; i++) to[next[from[i].key >> shift & mask]++] = from[i];
        Pair *sorted = to;
        to = from;
        from = sorted;
    }
    int64_t groups = 0;
    for (int64_t i = 0, last = -1; i < count; last = from[i++].key) {
        order[i] = from[i].place;
        distinct[groups] = from[i].key; /* kept only if it starts a group: there is no branch */
        starts[groups] = i;
        groups += from[i].key != last;
    }
    starts[groups] = count;
    return groups;
}

typedef struct {
    const int64_t *starts, *picks, *order;
    const void *weights;
    const char *table;
    char *out;
    int64_t count, row_bytes, height, is_far;
} Sums;

#define REAL float
#define TYPED(name) name##_float
#include "rows_sums.h"
#undef REAL
#undef TYPED
#define REAL double
#define TYPED(name) name##_double
#include "rows_sums.h"

/* out[i] is the sum of weight(k) * table[picks[k]], for k from starts[i] to starts[i + 1].
 * weight(k) is weights[order[k]], weights[k] without `order`, and 1 without `weights`.
 * One task computes each sum, so no result depends on the threads. */
OPH_EXPORT int sum_rows(const int64_t *starts, const int64_t *picks, const void *weights,
                        const int64_t *order, const void *table, void *out, int64_t count,
                        int64_t table_rows, int64_t width, int64_t element_bytes) {
    if (!count || !width) return OPH_OK;
    Sums job = {starts, picks, order, weights, table, out, count, width * element_bytes};
    int64_t bytes = (starts[count] + count) * (job.row_bytes + 16);
    job.height = 4 * TASK_BYTES / (bytes / count) + 1;
    job.is_far = table_rows * job.row_bytes > CACHED;
    oph_task task = element_bytes == sizeof(float) ? sum_block_float : sum_block_double;
    int64_t work = weights ? bytes / 2 : bytes / MOVED;
    return oph_parallel_for(task, &job, (count + job.height - 1) / job.height, work);
}

/* An id out of range takes the nearest row, and NaN takes the first. */
#define CLIP(type)                                                            \
    for (int64_t i = 0; i < count; i++) {                                     \
        type id = ((const type *)ids)[i];                                     \
        int64_t row = !(id > 0) ? 0 : id < (type)LARGE ? (int64_t)id : bound; \
        rows[i] = smaller(row, bound - 1);                                    \
    }

/* rows[i] is the row that ids[i] names, in a table of `bound` rows. */
OPH_EXPORT void rows_of_ids(const void *ids, int64_t kind, int64_t count, int64_t bound,
                            int64_t *rows) {
    static const int64_t LARGE = INT64_MAX;
    if (kind == IDS_INT32)
        for (int64_t i = 0; i < count; i++) {
            int64_t id = ((const int32_t *)ids)[i];
            rows[i] = smaller(id < 0 ? 0 : id, bound - 1);
        }
    else if (kind == IDS_INT64) CLIP(int64_t)
    else if (kind == IDS_FLOAT32) CLIP(float)
    else CLIP(double)
}

typedef struct {
    Move move;
    const char *ids;
    int64_t kind, bound;
} Lookup;

static int look_up_block(void *closure, int64_t block) {
    const Lookup job = *(Lookup *)closure;
    int64_t rows[TASK_BYTES / LINE + 1], first = block * job.move.height;
    int64_t id_bytes = job.kind == IDS_INT32 || job.kind == IDS_FLOAT32 ? 4 : 8;
    Move part = job.move;
    part.rows = rows;
    part.packed += first * part.row_bytes;
    part.count = smaller(part.height, part.count - first);
    rows_of_ids(job.ids + first * id_bytes, job.kind, part.count, job.bound, rows);
    return move_block(&part, 0);
}

/* out[i] = table[the row of ids[i]]. */
OPH_EXPORT int look_up(const void *ids, int64_t kind, int64_t count, int64_t bound,
                       const void *table, void *out, int64_t row_bytes) {
    Lookup job = {{(char *)table, out, NULL, count, row_bytes}, ids, kind, bound};
    return move(look_up_block, &job.move);
}

/* Lists the rows that the ids name in `rows`, ascending, and returns their number. out[r] is the
 * sum, in their order, of the values whose id names rows[r]. `rows` has room for one more, and
 * `scratch` has 7 * count + 1 elements. */
OPH_EXPORT int64_t sum_by_id(const void *ids, int64_t kind, int64_t count, int64_t bound,
                             const void *values, int64_t *rows, void *out, int64_t width,
                             int64_t element_bytes, int64_t *scratch) {
    int64_t *keys = scratch + 4 * count, *order = keys + count, *starts = order + count;
    rows_of_ids(ids, kind, count, bound, keys);
    int64_t groups = group_keys(keys, count, bound, order, rows, starts, scratch);
    sum_rows(starts, order, NULL, NULL, values, out, groups, count, width, element_bytes);
    return groups;
}
