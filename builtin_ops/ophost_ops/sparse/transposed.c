/* The product of a CSR matrix's transpose and a table, without sorting the matrix. A bitmap marks
 * the columns that occur, and a column's rank among those is its row in the compact result.
 *
 * Each task owns a band of the columns, and so a run of the result's rows. Every sum takes its
 * terms in the order of the matrix's rows, so no result depends on the bands or the threads.
 * The matrix is well formed. Arrays are contiguous and do not overlap. No allocation, no state. */
#include <string.h>

#include "ophost.h"

/* Entries go in batches, whose indices are all read before anything is stored. A processor that
 * lets no load pass a store of unknown address would otherwise take them strictly one by one. */
enum { BATCH = 8 };

#define EACH(count) _Pragma("GCC unroll 8") for (int e = 0; e < (count); e++)

/* Calls `function(..., k, count)` for runs of a span's entries. Each count is a constant. */
#define IN_BATCHES(span, function, ...)                                        \
    {                                                                          \
        int64_t k = (span).start, stop = (span).stop;                          \
        for (; k + BATCH <= stop; k += BATCH) function(__VA_ARGS__, k, BATCH); \
        for (; k + 2 <= stop; k += 2) function(__VA_ARGS__, k, 2);             \
        if (k < stop) function(__VA_ARGS__, k, 1);                             \
    }

/* 64 columns: which of them occur, and how many columns before them do. */
typedef struct {
    uint64_t marks;
    int64_t rank;
} Word;

/* The entries of one row of the matrix that lie in one band. */
typedef struct {
    int64_t start, stop;
} Span;

typedef struct {
    const int64_t *indptr, *indices;
    Word *words;
    Span *spans;
    int64_t *firsts, *columns; /* a band's rows of the result start at firsts[band] */
    int64_t rows, word_count, bands;
    const float *weights, *vector; /* these four are null, but for `multiply_vector` */
    float *sums, *out;
} Ranking;

OPH_INLINE int64_t first_word(const Ranking *job, int64_t band) {
    return job->word_count * band / job->bands;
}

/* The first of a row's entries that is not left of `column`. The compiler needs no branch. */
OPH_INLINE int64_t search(const int64_t *indices, Span row, int64_t column) {
    int64_t at = row.start, count = row.stop - row.start;
    for (; count > 1; count -= count / 2) at += indices[at + count / 2] < column ? count / 2 : 0;
    return at + (count && indices[at] < column);
}

OPH_INLINE void mark(const Ranking job, int64_t row, int64_t k, int count) {
    int64_t columns[BATCH];
    EACH(count) columns[e] = job.indices[k + e];
    EACH(count) job.words[columns[e] >> 6].marks |= 1ull << (columns[e] & 63);
    if (!job.sums) return;
    float factor = job.vector[row];
    EACH(count) job.sums[columns[e]] += job.weights[k + e] * factor;
}

static int mark_band(void *closure, int64_t band) {
    const Ranking job = *(Ranking *)closure;
    int64_t first = first_word(&job, band), end = first_word(&job, band + 1), count = 0;
    Span *spans = job.spans + band * job.rows;
    for (int64_t i = 0; i < job.rows; i++) { /* a loop of its own, so that the searches overlap */
        Span row = {job.indptr[i], job.indptr[i + 1]};
        spans[i].start = band == 0 ? row.start : search(job.indices, row, 64 * first);
        spans[i].stop = band + 1 == job.bands ? row.stop : search(job.indices, row, 64 * end);
    }
    memset(job.words + first, 0, (end - first) * sizeof(Word));
    if (job.sums) memset(job.sums + 64 * first, 0, 64 * (end - first) * sizeof(float));
    for (int64_t i = 0; i < job.rows; i++) IN_BATCHES(spans[i], mark, job, i)
    for (int64_t w = first; w < end; w++) count += __builtin_popcountll(job.words[w].marks);
    job.firsts[band + 1] = count;
    return OPH_OK;
}

static int rank_band(void *closure, int64_t band) {
    const Ranking job = *(Ranking *)closure;
    int64_t rank = job.firsts[band];
    for (int64_t w = first_word(&job, band), end = first_word(&job, band + 1); w < end; w++) {
        job.words[w].rank = rank;
        for (uint64_t marks = job.words[w].marks; marks; marks &= marks - 1, rank++) {
            int64_t column = job.columns[rank] = 64 * w + __builtin_ctzll(marks);
            if (job.sums) job.out[rank] = job.sums[column];
        }
    }
    return OPH_OK;
}

static int64_t run_ranking(Ranking job) {
    int64_t work = 4 * (job.indptr[job.rows] + job.word_count);
    oph_parallel_for(mark_band, &job, job.bands, work);
    job.firsts[0] = 0;
    for (int64_t band = 0; band < job.bands; band++) job.firsts[band + 1] += job.firsts[band];
    oph_parallel_for(rank_band, &job, job.bands, work);
    return job.firsts[job.bands];
}

/* Lists the columns that occur, ascending, and returns their number. For `scatter_products` it
 * fills `words` (word_count, 2), `spans` (bands, rows, 2) and `firsts` (bands + 1). */
OPH_EXPORT int64_t rank_columns(const int64_t *indptr, const int64_t *indices, int64_t *words,
                                int64_t *spans, int64_t *firsts, int64_t *columns, int64_t rows,
                                int64_t word_count, int64_t bands) {
    return run_ranking((Ranking){indptr, indices, (Word *)words, (Span *)spans, firsts, columns,
                                 rows, word_count, bands});
}

/* `rank_columns`, and in the same pass over the matrix its transpose times a vector, into `out`.
 * `sums` is scratch space for all 64 * word_count columns. */
OPH_EXPORT int64_t multiply_vector(const int64_t *indptr, const int64_t *indices, int64_t *words,
                                   int64_t *spans, int64_t *firsts, int64_t *columns, int64_t rows,
                                   int64_t word_count, int64_t bands, const float *weights,
                                   const float *vector, float *sums, float *out) {
    return run_ranking((Ranking){indptr, indices, (Word *)words, (Span *)spans, firsts, columns,
                                 rows, word_count, bands, weights, vector, sums, out});
}

typedef struct {
    const int64_t *indices, *firsts;
    const Word *words;
    const Span *spans;
    const void *weights, *table;
    void *out;
    int64_t rows, width;
} Products;

OPH_INLINE int64_t rank_of(const Word *words, int64_t column) {
    const Word word = words[column >> 6];
    return word.rank + __builtin_popcountll(word.marks << (~column & 63)) - 1;
}

#define SCATTER(REAL)                                                                           \
    OPH_INLINE void add_##REAL(const Products job, int64_t i, int64_t width, int64_t k,         \
                               int count) {                                                     \
        const REAL *row = (const REAL *)job.table + i * width;                                  \
        REAL *sums[BATCH], weights[BATCH];                                                      \
        EACH(count) weights[e] = ((const REAL *)job.weights)[k + e];                            \
        EACH(count) sums[e] = (REAL *)job.out + rank_of(job.words, job.indices[k + e]) * width; \
        int64_t j = 0;                                                                          \
        for (; j + LANES(REAL) <= width; j += LANES(REAL)) {                                    \
            Wide_##REAL part = *(const Wide_##REAL *)(row + j);                                 \
            EACH(count) *(Wide_##REAL *)(sums[e] + j) += weights[e] * part;                     \
        }                                                                                       \
        for (; j < width; j++) EACH(count) sums[e][j] += weights[e] * row[j];                   \
    }                                                                                           \
    static int scatter_##REAL(void *closure, int64_t band) {                                    \
        const Products job = *(Products *)closure;                                              \
        int64_t first = job.firsts[band], end = job.firsts[band + 1], width = job.width;        \
        const Span *spans = job.spans + band * job.rows;                                        \
        memset((REAL *)job.out + first * width, 0, (end - first) * width * sizeof(REAL));       \
        for (int64_t i = 0; i < job.rows; i++)                                                  \
            if (width == 1) IN_BATCHES(spans[i], add_##REAL, job, i, 1)                         \
            else IN_BATCHES(spans[i], add_##REAL, job, i, width)                                \
        return OPH_OK;                                                                          \
    }

#define LANES(REAL) (int64_t)(OPH_VECTOR_BYTES / sizeof(REAL))
typedef OPH_VECTOR(float) Wide_float;
typedef OPH_VECTOR(double) Wide_double;
SCATTER(float)
SCATTER(double)

/* Row r of `out` is the sum of weights[k] * table[i], over the entries k, in any row i, of the
 * column that has rank r. `words`, `spans` and `firsts` are those of `rank_columns`. */
OPH_EXPORT int scatter_products(const int64_t *indices, const int64_t *words, const int64_t *spans,
                                const int64_t *firsts, const void *weights, const void *table,
                                void *out, int64_t rows, int64_t bands, int64_t entries,
                                int64_t width, int64_t element_bytes) {
    if (!entries || !width) return OPH_OK;
    Products job = {indices, firsts, (const Word *)words, (const Span *)spans, weights, table, out,
                    rows,    width};
    oph_task task = element_bytes == sizeof(float) ? scatter_float : scatter_double;
    return oph_parallel_for(task, &job, bands, entries * (width + 4));
}
