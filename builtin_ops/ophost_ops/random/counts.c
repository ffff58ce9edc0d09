/* Draws of whole numbers: Poisson counts and categories. No result depends on the threads. */
#include <math.h>

#include "ophost.h"

enum {
    BLOCK = 1024, /* the counts that one stream gives */
    CHUNK = 16,   /* the categories that share a running total, as in choices.py */
    SHARE = 4096, /* the probabilities and draws of a task, if a row's fit in that */
};

/* From here on, the spread of a count is a billionth of its mean. */
#define LARGEST_RATE 1e18

/* The next number of a SplitMix64 stream. */
OPH_INLINE uint64_t next_bits(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
}

/* Between 0 and 1, and at neither. */
OPH_INLINE double next_unit(uint64_t *state) {
    return ((int64_t)(next_bits(state) >> 12) + 0.5) * 0x1p-52;
}

/* By walking up the distribution. If rounding leaves the point beyond it all, draw again. */
OPH_INLINE double small_count(uint64_t *state, double rate, double chance_of_none) {
    for (;;) {
        double point = next_unit(state), chance = chance_of_none;
        for (int count = 0; chance > 0; chance *= rate / ++count)
            if ((point -= chance) <= 0) return count;
    }
}

/* Stirling's series, arranged so that no huge terms cancel. */
OPH_INLINE double log_chance(double count, double rate) {
    int sign;
    if (count < 100) return count * log(rate) - rate - lgamma_r(count + 1, &sign);
    double excess = count - rate, correction = (1 - 1 / (30 * count * count)) / (12 * count);
    return excess - count * log1p(excess / rate) - log(2 * M_PI * count) / 2 - correction;
}

/* Hörmann's transformed rejection, for rates from 10 on. */
static double large_count(uint64_t *state, double rate) {
    double b = 0.931 + 2.53 * sqrt(rate), a = 0.02483 * b - 0.059;
    for (;;) {
        double u = next_unit(state) - 0.5, v = next_unit(state), margin = 0.5 - fabs(u);
        double count = floor((2 * a / margin + b) * u + rate + 0.43);
        if (margin >= 0.07 && v <= 0.9277 - 3.6224 / (b - 2)) return count;
        if (count < 0 || (margin < 0.013 && v > margin)) continue;
        double height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b);
        if (log(height) <= log_chance(count, rate)) return count;
    }
}

typedef struct { double *out; const double *rates; int64_t size, each; uint64_t key; } Counts;

static int poisson_block(void *closure, int64_t block) {
    const Counts job = *(Counts *)closure;
    uint64_t seed = job.key + block, state = next_bits(&seed);
    int64_t at = block * BLOCK, end = at + BLOCK < job.size ? at + BLOCK : job.size;
    for (int64_t row = at / job.each; at < end; row++) {
        double rate = job.rates[row], chance_of_none = rate < 10 ? exp(-rate) : 0;
        for (; at < end && at < (row + 1) * job.each; at++)
            job.out[at] = rate < 10              ? small_count(&state, rate, chance_of_none)
                          : rate <= LARGEST_RATE ? large_count(&state, rate)
                                                 : fmax(rate, LARGEST_RATE);
    }
    return OPH_OK;
}

/* `each` counts in a row for every rate, none of which is negative. */
OPH_EXPORT int poisson(double *out, const double *rates, int64_t size, int64_t each, uint64_t key) {
    Counts job = {out, rates, size, each, key};
    return oph_parallel_for(poisson_block, &job, (size + BLOCK - 1) / BLOCK, 16 * size);
}

typedef struct {
    const void *table;
    const double *points;
    double *ends;
    int64_t *chosen;
    int64_t item_bytes, rows, classes, draws, rows_per_task;
} Choices;

OPH_INLINE double weight_at(const void *row, int is_double, int64_t at) {
    return is_double ? ((const double *)row)[at] : ((const float *)row)[at];
}

OPH_INLINE void choose_in_row(const Choices *job, int64_t row, int is_double) {
    int64_t classes = job->classes, chunks = (classes + CHUNK - 1) / CHUNK;
    const void *weights = (const char *)job->table + row * classes * job->item_bytes;
    double *ends = job->ends + row * chunks, total = 0;
    int has_negative = 0;
    for (int64_t i = 0; i < classes; i++) has_negative |= weight_at(weights, is_double, i) < 0;
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        double sum = 0;
        for (int64_t i = chunk * CHUNK; i < (chunk + 1) * CHUNK && i < classes; i++)
            sum += weight_at(weights, is_double, i);
        ends[chunk] = total += sum;
    }
    if (has_negative || !(total > 0 && total < INFINITY)) {
        ends[chunks - 1] = NAN;
        return;
    }
    for (int64_t draw = row * job->draws; draw < (row + 1) * job->draws; draw++) {
        double point = job->points[draw] * total;
        if (point >= total) point = nextafter(total, 0);
        int64_t chunk = 0;
        for (int64_t length = chunks, half; (half = length / 2); length -= half)
            chunk += half * (ends[chunk + half - 1] <= point);
        /* Should rounding carry the point past the chunk, its last possible category stays. */
        double reached = chunk ? ends[chunk - 1] : 0;
        for (int64_t i = chunk * CHUNK; i < (chunk + 1) * CHUNK && i < classes; i++) {
            double weight = weight_at(weights, is_double, i);
            if (weight > 0) job->chosen[draw] = i;
            if ((reached += weight) > point) break;
        }
    }
}

static int choice_task(void *closure, int64_t index) {
    const Choices *job = closure;
    int64_t first = index * job->rows_per_task;
    for (int64_t row = first; row < first + job->rows_per_task && row < job->rows; row++)
        if (job->item_bytes == 8) choose_in_row(job, row, 1);
        else choose_in_row(job, row, 0);
    return OPH_OK;
}

/* For each of (rows, draws) `points` in [0, 1), the category of its row that covers it. `table` is
 * (rows, classes) float32 or float64, with a class at least. `ends` is scratch for a running total
 * for each chunk. A row that cannot be drawn from leaves NaN there, and nothing in `chosen`. */
OPH_EXPORT int choose(const void *table, int64_t item_bytes, const double *points, double *ends,
                      int64_t *chosen, int64_t rows, int64_t classes, int64_t draws) {
    int64_t work = classes + CHUNK * draws, each = SHARE / work + 1;
    Choices job = {table, points, ends, chosen, item_bytes, rows, classes, draws, each};
    return oph_parallel_for(choice_task, &job, (rows + each - 1) / each, 2 * rows * work);
}
