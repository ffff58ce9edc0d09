/* Weighted sums of rows, kept in registers. rows.c includes this once per type. */

typedef OPH_VECTOR(REAL) TYPED(Wide);
typedef REAL TYPED(Short) __attribute__((vector_size(16), aligned(sizeof(REAL)), may_alias));

#define EACH(vectors) _Pragma("GCC unroll 8") for (int v = 0; v < (vectors); v++)

#define ADD_TERM(sums, k, Vector, vectors)                                                   \
    {                                                                                        \
        if (sizeof(Vector) >= 16 && job.is_far)                                              \
            fetch(table + job.picks[smaller(k + AHEAD, last)] * job.row_bytes, sizeof sums); \
        REAL weight = !weights ? 1 : weights[job.order ? job.order[k] : k];                  \
        const Vector *row = (const void *)(table + job.picks[k] * job.row_bytes);            \
        EACH(vectors) sums[v] += weight * row[v];                                            \
    }

/* Defines a function that sums `vectors` vectors of columns, from byte `offset` on. A narrow tile
 * spreads its terms over two sets of sums, or each addition would wait for the one before. Plain
 * sums keep their order, so that an embedding's sparse gradient is exactly its dense one. */
#define TILE(name, Vector, vectors)                                                           \
    OPH_INLINE void TYPED(name)(const Sums job, int64_t first, int64_t end, int64_t offset) { \
        const char *table = job.table + offset;                                               \
        const REAL *weights = job.weights;                                                    \
        int64_t last = job.starts[job.count] - 1;                                             \
        for (int64_t i = first; i < end; i++) {                                               \
            Vector even[vectors], odd[vectors];                                               \
            EACH(vectors) even[v] = odd[v] = (Vector){0};                                     \
            int64_t k = job.starts[i], stop = job.starts[i + 1];                              \
            for (; (vectors) < 4 && weights && k + 1 < stop; k += 2) {                        \
                ADD_TERM(even, k, Vector, vectors)                                            \
                ADD_TERM(odd, k + 1, Vector, vectors)                                         \
            }                                                                                 \
            for (; k < stop; k++) ADD_TERM(even, k, Vector, vectors)                          \
            if ((vectors) < 4) EACH(vectors) even[v] += odd[v];                               \
            Vector *out = (void *)(job.out + offset + i * job.row_bytes);                     \
            EACH(vectors) out[v] = even[v];                                                   \
        }                                                                                     \
    }

TILE(eight_vectors, TYPED(Wide), 8)
TILE(four_vectors, TYPED(Wide), 4)
TILE(two_vectors, TYPED(Wide), 2)
TILE(one_vector, TYPED(Wide), 1)
TILE(short_vector, TYPED(Short), 1)
TILE(one_element, REAL, 1)

#define COVER(name, bytes) \
    for (; at + (int64_t)(bytes) <= job.row_bytes; at += bytes) TYPED(name)(job, first, end, at);

/* Covers the columns with the widest tiles that fit. */
OPH_INLINE void TYPED(sum_tiles)(const Sums job, int64_t first, int64_t end) {
    int64_t at = 0;
    COVER(eight_vectors, 8 * OPH_VECTOR_BYTES)
    COVER(four_vectors, 4 * OPH_VECTOR_BYTES)
    COVER(two_vectors, 2 * OPH_VECTOR_BYTES)
    COVER(one_vector, OPH_VECTOR_BYTES)
    if (job.row_bytes < 16) COVER(one_element, sizeof(REAL))
    for (; at < job.row_bytes; at += 16) /* the last may write a few columns again */
        TYPED(short_vector)(job, first, end, smaller(at, job.row_bytes - 16));
}

static int TYPED(sum_block)(void *closure, int64_t block) {
    const Sums job = *(Sums *)closure;
    int64_t first = block * job.height, end = smaller(first + job.height, job.count);
    /* In each copy of the loops, the compiler knows where a weight is. */
    if (!job.weights) TYPED(sum_tiles)(job, first, end);
    else if (!job.order) TYPED(sum_tiles)(job, first, end);
    else TYPED(sum_tiles)(job, first, end);
    return OPH_OK;
}

#undef EACH
#undef ADD_TERM
#undef TILE
#undef COVER
