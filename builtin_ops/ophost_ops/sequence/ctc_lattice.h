/* The CTC loss and its derivative, by the forward-backward algorithm, one sample to a task.
 *
 * Position i of the lattice has two states: letter i of the label, and the blank next to it, on
 * the side from which the sweep comes. Vectors run along the positions. */
#include <stdlib.h>
#include <string.h>

#include "ctc_wide.h"

typedef struct {
    const real *data;       /* (frames, samples, letters) logits; letters is at least 1 */
    const int64_t *labels;  /* (samples, width); those in use are letters, but not the blank */
    const int64_t *lengths; /* (2, samples): frames in use, and then the label's letters in use */
    real *loss;             /* (samples) */
    real *slopes;           /* (samples, frames, letters): each loss's derivative; may be null */
    int64_t frames, samples, letters, width, blank;
} batch;

/* What the backward sweep needs of one frame at LANES positions. */
typedef struct {
    wide emission, letter;
} record;

typedef struct {
    const real *logits; /* the first frame */
    const int64_t *label;
    real *slopes;
    int64_t frames, length;
    int64_t groups; /* the vectors that hold length + 1 positions */
    vector *row;    /* a frame's logits, padded with minus infinity */
    vector *gathered, *shares;
    /* Whether a letter differs from the one before. Readable one place past the end. */
    real_bits *differs;
    /* The letter states are read one place to either side, so their parts are kept apart. */
    vector *mantissas, *exponents;
    wide *blanks, *blank_emissions;
    record *history; /* (frames, groups) */
} lattice;

typedef enum { FORWARD = -1, BACKWARD = 1 } sweep; /* where a position's predecessor is */

static int64_t vectors_for(int64_t count) { return (count + LANES - 1) / LANES; }

static vector *take(vector **next, int64_t count) { return (*next += count) - count; }

/* Give the lattice its arrays. Returns the block to free, or null. */
static void *allocate(lattice *s, int64_t letters) {
    int64_t groups = s->groups, row = vectors_for(letters), kept = s->slopes ? s->frames : 0;
    int64_t count = row + 7 * groups + 5 + kept * (2 + 4 * groups);
    vector *block = aligned_alloc(sizeof(vector), count * sizeof(vector)), *next = block;
    if (!block) return NULL;
    s->row = take(&next, row);
    s->gathered = take(&next, groups);
    s->shares = take(&next, groups);
    s->differs = (real_bits *)take(&next, groups + 1);
    s->mantissas = take(&next, groups + 2) + 1;
    s->exponents = take(&next, groups + 2) + 1;
    s->blanks = (wide *)take(&next, 2 * groups);
    s->blank_emissions = (wide *)take(&next, 2 * kept);
    s->history = (record *)take(&next, 4 * groups * kept);

    s->gathered[groups - 1] = splat(-INFINITY);
    for (int64_t i = 0; i < (groups + 1) * LANES; i++)
        s->differs[i] = -(real_bits)(0 < i && i < s->length && s->label[i] != s->label[i - 1]);
    return block;
}

/* Put all probability on the blank at one position. */
static void start_at(const lattice *s, int64_t position) {
    wide zero = {splat(1), splat(-INFINITY)};
    for (int64_t g = -1; g <= s->groups; g++)
        s->mantissas[g] = zero.mantissa, s->exponents[g] = zero.exponent;
    for (int64_t g = 0; g < s->groups; g++) s->blanks[g] = zero;
    s->blanks[position / LANES].exponent[position % LANES] = 0;
}

OPH_INLINE wide letters_at(const lattice *s, int64_t group, int shift) {
    return (wide){*(vector *)((real *)(s->mantissas + group) + shift),
                  *(vector *)((real *)(s->exponents + group) + shift)};
}

OPH_INLINE wide arriving_at_blanks(const lattice *s, int64_t group, sweep way) {
    return plus(s->blanks[group], letters_at(s, group, way));
}

/* Move one group on by a frame, in place, so before the group of its predecessors.
 * Returns what arrived at its letters, before they emit. */
OPH_INLINE wide advance(const lattice *s, int64_t group, sweep way, wide emission,
                        wide blank_emission) {
    wide at_blanks = arriving_at_blanks(s, group, way);
    /* Only between two different letters may a path skip the blank. */
    bits may_skip = *(bits *)(s->differs + group * LANES + (way == BACKWARD));
    wide at_letters = plus(letters_at(s, group, 0), either(may_skip, at_blanks, s->blanks[group]));
    wide letters = normalised(times(at_letters, emission));
    s->blanks[group] = normalised(times(at_blanks, blank_emission));
    s->mantissas[group] = letters.mantissa, s->exponents[group] = letters.exponent;
    return at_letters;
}

/* Leave exp(logits - top) in the row, where `top` is the largest logit. Returns their sum. */
OPH_INLINE real exponentiate(vector *row, const real *logits, int64_t letters, real *top) {
    int64_t count = vectors_for(letters);
    row[count - 1] = splat(-INFINITY);
    memcpy(row, logits, letters * sizeof(real));
    vector tops = row[0], sums = splat(0);
    for (int64_t v = 1; v < count; v++) tops = larger(row[v], tops);
    *top = lane_max(tops);
    for (int64_t v = 0; v < count; v++) sums += row[v] = narrowed(wide_exp(row[v] - *top));
    return lane_sum(sums);
}

/* Emissions are not divided by their frame's sum: returns the log of the product of those sums.
 * Starts the slopes off as the softmax. */
static double sweep_forward(lattice s, const batch *all) {
    double log_sums = 0;
    start_at(&s, 0);
    for (int64_t t = 0; t < s.frames; t++) {
        const real *logits = s.logits + t * all->samples * all->letters;
        for (int64_t i = 0; i < s.length; i++) ((real *)s.gathered)[i] = logits[s.label[i]];
        real top, sum = exponentiate(s.row, logits, all->letters, &top);
        log_sums += log(sum);
        wide blank_emission = wide_exp(splat(logits[all->blank] - top));
        for (int64_t g = s.groups - 1; g >= 0; g--) {
            wide emission = wide_exp(s.gathered[g] - top);
            advance(&s, g, FORWARD, emission, blank_emission);
            if (s.slopes) s.history[t * s.groups + g] = (record){emission, letters_at(&s, g, 0)};
        }
        if (!s.slopes) continue;
        s.blank_emissions[t] = blank_emission;
        real *restrict slopes = s.slopes + t * all->letters, scale = 1 / sum;
        for (int64_t c = 0; c < all->letters; c++) slopes[c] = ((real *)s.row)[c] * scale;
    }
    return log_sums;
}

/* Subtract from the slopes each letter's share of the paths through each frame. */
static void sweep_backward(lattice s, const batch *all, wide reciprocal_of_total) {
    start_at(&s, s.length ? s.length - 1 : 0);
    for (int64_t t = s.frames - 1; t >= 0; t--) {
        const record *records = s.history + t * s.groups;
        vector sums = splat(0);
        for (int64_t g = 0; g < s.groups; g++) {
            wide onward = advance(&s, g, BACKWARD, records[g].emission, s.blank_emissions[t]);
            wide share = times(times(records[g].letter, onward), reciprocal_of_total);
            /* Exponents too large to be exact could make a share of any size. */
            share.exponent = smaller(splat(1), share.exponent);
            sums += s.shares[g] = smaller(narrowed(share), splat(1));
        }
        real *slopes = s.slopes + t * all->letters;
        for (int64_t i = 0; i < s.length; i++) slopes[s.label[i]] -= ((real *)s.shares)[i];
        slopes[all->blank] -= 1 - lane_sum(sums);
    }
}

/* The loss of a lattice. If that is finite, the slopes of its frames are complete. */
static double solve(const lattice *s, const batch *all) {
    double log_sums = sweep_forward(*s, all);
    wide ends = normalised(arriving_at_blanks(s, s->length / LANES, FORWARD));
    real mantissa = ends.mantissa[s->length % LANES], exponent = ends.exponent[s->length % LANES];
    double loss = log_sums - log(mantissa) - exponent * M_LN2;
    if (s->slopes && isfinite(loss))
        sweep_backward(*s, all, (wide){splat(1 / mantissa), splat(-exponent)});
    return loss < 0 ? 0 : loss; /* rounding may take a certain label past certainty */
}

static int loss_task(void *closure, int64_t sample) {
    const batch *all = closure;
    lattice s = {
        .logits = all->data + sample * all->letters,
        .label = all->labels + sample * all->width,
        .slopes = all->slopes ? all->slopes + sample * all->frames * all->letters : NULL,
        .frames = all->lengths[sample],
        .length = all->lengths[all->samples + sample],
    };
    s.groups = vectors_for(s.length + 1);
    double loss = INFINITY;
    if (s.length <= s.frames) {
        void *block = allocate(&s, all->letters);
        if (!block) return OPH_NO_MEMORY;
        loss = solve(&s, all);
        free(block);
    }
    all->loss[sample] = loss;
    if (!s.slopes) return OPH_OK;
    int64_t used = isinf(loss) ? 0 : s.frames * all->letters;
    if (isnan(loss))
        for (int64_t i = 0; i < used; i++) s.slopes[i] = NAN;
    memset(s.slopes + used, 0, (all->frames * all->letters - used) * sizeof(real));
    return OPH_OK;
}

static int compute_losses(batch all) {
    int64_t work = all.samples * all.frames * (100 + 4 * all.letters + 16 * all.width);
    return oph_parallel_for(loss_task, &all, all.samples, work);
}

/* out[t, n, :] = grad[n] * slopes[n, t, :] */
typedef struct {
    const real *slopes, *grad;
    real *out;
    int64_t frames, samples, letters;
} weighing;

static int weigh_frame(void *closure, int64_t t) {
    weighing job = *(weighing *)closure;
    for (int64_t n = 0; n < job.samples; n++) {
        const real *slopes = job.slopes + (n * job.frames + t) * job.letters, weight = job.grad[n];
        real *restrict out = job.out + (t * job.samples + n) * job.letters;
        for (int64_t c = 0; c < job.letters; c++) out[c] = weight * slopes[c];
    }
    return OPH_OK;
}

static int weigh_slopes(weighing job) {
    if (!job.samples) return OPH_OK; /* an empty array may claim any number of frames */
    return oph_parallel_for(weigh_frame, &job, job.frames, job.frames * job.samples * job.letters);
}
