/* Sums and linear maps by channel, each in one pass over an array. channelwise.py says how the
 * array is divided, which does not depend on the threads. Define REAL_BYTES first. */
#include <stdlib.h>

#include "../common/loops.h"
#include "../common/real_vector.h"

/* `Tiling` in channelwise.py. */
typedef struct {
    int64_t size, channels, inner, slots, run, tile_slots, tile_rows;
} Tiling;

/* A tile has `slots` slots from `first` on, in the rows that start at `start`, `start + step` and
 * so on below `end`. */
typedef struct {
    int64_t band, first, slots, start, step, end;
} Tile;

static int64_t count_bands(const Tiling *t) {
    return t->size ? ceil_div(t->size, t->slots * t->run * t->tile_rows) : 0;
}

static int run_tiles(oph_task task, void *job, const Tiling *t) {
    return oph_parallel_for(task, job, count_bands(t) * ceil_div(t->slots, t->tile_slots), t->size);
}

static Tile locate(const Tiling *t, int64_t tile) {
    int64_t columns = ceil_div(t->slots, t->tile_slots), band = tile / columns;
    int64_t first = tile % columns * t->tile_slots, step = t->slots * t->run;
    int64_t top = band * t->tile_rows * step, end = smaller(top + t->tile_rows * step, t->size);
    return (Tile){band, first, smaller(t->tile_slots, t->slots - first), top + first * t->run, step,
                  end};
}

/* Runs the statement that follows for each slot of a row, with the slot's channel. */
#define EACH_SLOT(t, slot, channel)                                            \
    for (int64_t slot = 0, repeats = (t)->inner / (t)->run; slot < (t)->slots;) \
        for (int64_t channel = 0; channel < (t)->channels; channel++)          \
            for (int64_t stop = slot + repeats; slot < stop; slot++)

/* All sums are in float64. */
typedef OPH_VECTOR(double) wide;
enum { WIDE_LANES = OPH_VECTOR_BYTES / 8 };

OPH_INLINE wide widened(const real *from) {
#if REAL_BYTES == 4 && defined(__AVX512F__)
    return _mm512_cvtps_pd(_mm256_loadu_ps(from));
#elif REAL_BYTES == 4 && defined(__AVX2__)
    return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
    wide x;
    for (int i = 0; i < WIDE_LANES; i++) x[i] = from[i];
    return x;
#endif
}

OPH_INLINE double sum_of_lanes(const wide *gang) {
    wide all = (gang[0] + gang[1]) + (gang[2] + gang[3]);
    double total = all[0];
    for (int i = 1; i < WIDE_LANES; i++) total += all[i];
    return total;
}

/* With d = x - centre, the two sums are of: x and nothing, d and d * d, or g and g * d. */
enum { VALUES, DEVIATIONS, GRADIENTS };

typedef struct {
    const Tiling *tiling;
    int kind;
    const real *x, *g;
    double *centres, *partial; /* (slots) and (bands, 2, slots) */
} Sums;

/* Adds to the two sums, be they numbers or vectors. `g` is read only for GRADIENTS. */
#define ADD_TERMS(kind, total, products, x, g, centre)       \
    do {                                                     \
        typeof(total) deviation = (x), factor;               \
        if (kind != VALUES) deviation -= centre;             \
        factor = deviation;                                  \
        if (kind == GRADIENTS) factor = (g);                 \
        total += factor;                                     \
        if (kind != VALUES) products += factor * deviation;  \
    } while (0)

OPH_INLINE void sum_run(int kind, const real *x, const real *g, int64_t count, double centre,
                        double *total, double *products) {
    wide first[GANG] = {0}, second[GANG] = {0};
    int64_t i = 0;
    for (; i + GANG * WIDE_LANES <= count; i += GANG * WIDE_LANES) EACH(u, GANG) {
        int64_t at = i + u * WIDE_LANES;
        ADD_TERMS(kind, first[u], second[u], widened(x + at), widened(g + at), centre);
    }
    for (; i + WIDE_LANES <= count; i += WIDE_LANES)
        ADD_TERMS(kind, first[0], second[0], widened(x + i), widened(g + i), centre);
    double one = sum_of_lanes(first), other = sum_of_lanes(second);
    for (; i < count; i++) ADD_TERMS(kind, one, other, (double)x[i], (double)g[i], centre);
    *total += one, *products += other;
}

/* Several rows of single values at once, so that the sums are loaded and stored less often. */
OPH_INLINE void sum_rows(int kind, const real *x, const real *g, int rows, int64_t step,
                         int64_t count, const double *centres, double *totals, double *products) {
    int64_t i = 0;
    for (; i + WIDE_LANES <= count; i += WIDE_LANES) {
        wide one = *(wide *)(totals + i), other = *(wide *)(products + i);
        wide centre = *(const wide *)(centres + i);
        EACH(u, rows) {
            int64_t at = u * step + i;
            ADD_TERMS(kind, one, other, widened(x + at), widened(g + at), centre);
        }
        *(wide *)(totals + i) = one, *(wide *)(products + i) = other;
    }
    for (; i < count; i++) EACH(u, rows) {
        int64_t at = u * step + i;
        ADD_TERMS(kind, totals[i], products[i], (double)x[at], (double)g[at], centres[i]);
    }
}

OPH_INLINE int sum_tile(int kind, const Sums *job, int64_t index) {
    const Tiling *t = job->tiling;
    Tile tile = locate(t, index);
    const real *x = job->x, *g = kind == GRADIENTS ? job->g : x;
    double *totals = job->partial + 2 * tile.band * t->slots + tile.first;
    double *products = totals + t->slots, *centres = job->centres + tile.first;
    for (int64_t i = 0; i < tile.slots; i++) totals[i] = products[i] = 0;
    int64_t at = tile.start, step = tile.step, run = t->run;
    if (run > 1) {
        for (; at < tile.end; at += step)
            for (int64_t i = 0; i < tile.slots; i++)
                sum_run(kind, x + at + i * run, g + at + i * run, run, centres[i], totals + i,
                        products + i);
        return OPH_OK;
    }
    for (; at + (GANG - 1) * step + tile.slots <= tile.end; at += GANG * step)
        sum_rows(kind, x + at, g + at, GANG, step, tile.slots, centres, totals, products);
    for (; at < tile.end; at += step) {
        int64_t count = smaller(tile.slots, tile.end - at); /* the last row may be short */
        sum_rows(kind, x + at, g + at, 1, step, count, centres, totals, products);
    }
    return OPH_OK;
}

static int sum_task(void *closure, int64_t index) {
    const Sums *job = closure;
    return job->kind == VALUES       ? sum_tile(VALUES, job, index)
           : job->kind == DEVIATIONS ? sum_tile(DEVIATIONS, job, index)
                                     : sum_tile(GRADIENTS, job, index);
}

/* Fill `sums`, which is (2, channels). `centres` has one for each channel, except for VALUES. */
static int sum_channels(const Tiling *t, int kind, const real *x, const real *g,
                        const double *centres, double *sums) {
    int64_t bands = count_bands(t), slots = t->slots;
    for (int64_t i = 0; i < 2 * t->channels; i++) sums[i] = 0;
    if (!bands) return OPH_OK;
    double *memory = malloc((1 + 2 * bands) * slots * sizeof(double));
    if (!memory) return OPH_NO_MEMORY;
    Sums job = {t, kind, x, g, memory, memory + slots};
    EACH_SLOT(t, slot, channel) job.centres[slot] = centres ? centres[channel] : 0;
    int status = run_tiles(sum_task, &job, t);
    for (int64_t band = 1; band < bands; band++)
        for (int64_t i = 0; i < 2 * slots; i++) job.partial[i] += job.partial[2 * band * slots + i];
    EACH_SLOT(t, slot, channel) {
        sums[channel] += job.partial[slot];
        sums[t->channels + channel] += job.partial[slots + slot];
    }
    free(memory);
    return status;
}

/* out = (x - centre) * slope + shift + gain * g, without the last term if `g` is NULL. */
typedef struct {
    double centre, slope, shift, gain;
} Terms;

typedef struct {
    const Tiling *tiling;
    const real *x, *g;
    real *out, *terms; /* a row each of the slots' centres, slopes, shifts and gains */
} Map;

/* The terms advance with the values if `stride` is 1, and not if it is 0. */
OPH_INLINE void map_values(int has_g, const real *restrict x, const real *restrict g,
                           real *restrict out, int64_t count, const real *restrict terms,
                           int64_t slots, int stride) {
    for (int64_t i = 0; i < count; i++) {
        const real *own = terms + i * stride;
        real value = (x[i] - own[0]) * own[slots] + own[2 * slots];
        out[i] = has_g ? value + own[3 * slots] * g[i] : value;
    }
}

OPH_INLINE int map_tile(int has_g, const Map *job, int64_t index) {
    Tile tile = locate(job->tiling, index);
    const real *x = job->x, *g = has_g ? job->g : x, *terms = job->terms + tile.first;
    int64_t run = job->tiling->run, slots = job->tiling->slots;
    for (int64_t start = tile.start; start < tile.end; start += tile.step) {
        if (run == 1)
            map_values(has_g, x + start, g + start, job->out + start,
                       smaller(tile.slots, tile.end - start), terms, slots, 1);
        else
            for (int64_t i = 0, at = start; i < tile.slots; i++, at += run)
                map_values(has_g, x + at, g + at, job->out + at, run, terms + i, slots, 0);
    }
    return OPH_OK;
}

static int map_task(void *closure, int64_t index) {
    const Map *job = closure;
    return job->g ? map_tile(1, job, index) : map_tile(0, job, index);
}

/* `terms_of(source, channel)` gives each channel's terms. `out` overlaps neither input. */
OPH_INLINE int map_channels(const Tiling *t, const real *x, const real *g, real *out,
                            Terms (*terms_of)(const void *, int64_t), const void *source) {
    if (!t->size) return OPH_OK;
    int64_t slots = t->slots, repeats = t->inner / t->run, period = t->channels * repeats;
    Map job = {t, x, g, out, malloc(4 * slots * sizeof(real))};
    if (!job.terms) return OPH_NO_MEMORY;
    for (int64_t channel = 0; channel < t->channels; channel++) {
        Terms exact = terms_of(source, channel);
        /* What rounding takes from a large centre can be much of the spread: the shift gets it. */
        double lost = exact.centre - (real)exact.centre;
        if (fabs(lost) > 0) exact.shift -= lost * exact.slope;
        for (int64_t i = 0; i < repeats; i++) {
            real *own = job.terms + channel * repeats + i;
            own[0] = exact.centre, own[slots] = exact.slope;
            own[2 * slots] = exact.shift, own[3 * slots] = exact.gain;
        }
    }
    for (real *row = job.terms; row < job.terms + 4 * slots; row += slots)
        for (int64_t slot = period; slot < slots; slot++) row[slot] = row[slot - period];
    int status = run_tiles(map_task, &job, t);
    free(job.terms);
    return status;
}
