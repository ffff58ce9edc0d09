/* One step of an optimizer, as a single pass over the weight, its gradient and its states.
 * Define REAL_BYTES first. */
#include "../common/partial_vector.h"

enum { SGD, SGD_MOM, NAG_MOM, ADAM, RMSPROP, ADAGRAD }; /* `Rule` in updates.py */
enum { BLOCK = 4096, ROWS_AHEAD = 4, LINE = 64 / REAL_BYTES, MOST_FETCHED = 8 * LINE };

/* The gradient has `size` values in rows of `width`. Its rows belong to those of the other arrays
 * that `rows` lists, or to all of them if that is NULL. `out` may be `weight`. */
typedef struct {
    int rule;
    const real *weight, *grad;
    real *out, *first, *second;
    const int64_t *rows;
    int64_t size, width;
    double lr, wd, rescale, clip, epsilon, kept, second_kept, weight_clip;
} Step;

/* A moving average weighs its old value by `kept`, and the new one by `taken`. */
typedef struct {
    real lr, wd, rescale, limit, epsilon, kept, taken, second_kept, second_taken, weight_limit;
} Numbers;

OPH_INLINE int states_of(int rule) { return rule == SGD ? 0 : rule == ADAM ? 2 : 1; }

OPH_INLINE real limit_of(double clip) { return clip >= 0 ? clip : INFINITY; }

/* NaN stays NaN. */
OPH_INLINE vector clipped(vector x, real limit) {
    return higher(splat(-limit), lower(splat(limit), x));
}

/* The new weight. The states are updated in place. */
OPH_INLINE vector stepped(int rule, Numbers n, vector w, vector g, vector *first, vector *second) {
    int clips_decay = rule == ADAM || rule == RMSPROP;
    vector slope = clipped(clips_decay ? n.rescale * g + n.wd * w : n.rescale * g, n.limit);
    vector descent = n.lr * (slope + n.wd * w);
    switch (rule) {
    case SGD:
        return w - descent;
    case SGD_MOM:
        *first = n.kept * *first - descent;
        return w + *first;
    case NAG_MOM:
        *first = n.kept * *first - descent;
        return w + (n.kept * *first - descent);
    case ADAM:
        *first = n.kept * *first + n.taken * slope;
        *second = n.second_kept * *second + n.second_taken * slope * slope;
        return w - n.lr * *first / (square_root(*second) + n.epsilon);
    case RMSPROP:
        *first = n.kept * *first + n.taken * slope * slope;
        return clipped(w - n.lr * slope / square_root(*first + n.epsilon), n.weight_limit);
    default:
        *first += slope * slope;
        return w - n.lr * (slope / square_root(*first + n.epsilon) + n.wd * w);
    }
}

/* Up to a vector of values, which are at `from` in the gradient and at `at` in the others. */
OPH_INLINE void step_values(int rule, const Step *s, Numbers n, int64_t from, int64_t at,
                            int count) {
    vector first = {0}, second = {0};
    if (states_of(rule) > 0) first = load_lanes(s->first + at, count);
    if (states_of(rule) > 1) second = load_lanes(s->second + at, count);
    vector w = load_lanes(s->weight + at, count), g = load_lanes(s->grad + from, count);
    store_lanes(s->out + at, stepped(rule, n, w, g, &first, &second), count);
    if (states_of(rule) > 0) store_lanes(s->first + at, first, count);
    if (states_of(rule) > 1) store_lanes(s->second + at, second, count);
}

/* The processor cannot foresee the start of a listed row. */
OPH_INLINE void fetch_row(int rule, const Step *s, int64_t row) {
    for (int64_t i = 0; i < s->width && i < MOST_FETCHED; i += LINE) {
        int64_t at = s->rows[row] * s->width + i;
        __builtin_prefetch(s->weight + at);
        if (states_of(rule) > 0) __builtin_prefetch(s->first + at);
        if (states_of(rule) > 1) __builtin_prefetch(s->second + at);
    }
}

OPH_INLINE int step_block(int rule, Step s, int64_t block) {
    Numbers n = {s.lr,   s.wd,       s.rescale,     limit_of(s.clip),  s.epsilon,
                 s.kept, 1 - s.kept, s.second_kept, 1 - s.second_kept, limit_of(s.weight_clip)};
    int64_t from = block * BLOCK, end = from + BLOCK < s.size ? from + BLOCK : s.size;
    for (int64_t row = from / s.width; from < end; row++) {
        int64_t stop = (row + 1) * s.width < end ? (row + 1) * s.width : end;
        int64_t shift = s.rows ? (s.rows[row] - row) * s.width : 0;
        if (s.rows && (row + ROWS_AHEAD) * s.width < s.size) fetch_row(rule, &s, row + ROWS_AHEAD);
        for (; from + LANES <= stop; from += LANES)
            step_values(rule, &s, n, from, from + shift, LANES);
        if (from < stop) step_values(rule, &s, n, from, from + shift, stop - from);
        from = stop;
    }
    return OPH_OK;
}

static int step_task(void *closure, int64_t block) {
    const Step *s = closure;
    switch (s->rule) {
    case SGD: return step_block(SGD, *s, block);
    case SGD_MOM: return step_block(SGD_MOM, *s, block);
    case NAG_MOM: return step_block(NAG_MOM, *s, block);
    case ADAM: return step_block(ADAM, *s, block);
    case RMSPROP: return step_block(RMSPROP, *s, block);
    default: return step_block(ADAGRAD, *s, block);
    }
}

static int run_step(Step s) {
    return oph_parallel_for(step_task, &s, (s.size + BLOCK - 1) / BLOCK, s.size);
}
