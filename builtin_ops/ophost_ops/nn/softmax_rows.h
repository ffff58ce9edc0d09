/* The softmax of one contiguous row of at least LANES classes, and its gradient. The last vector
 * steps back to overlap the one before, so there is no scalar tail. */

enum { STRIDE = GANG * LANES, LONGEST_SUM = 2048 /* longer sums go on in float64 */ };

static const real_bits LANE_NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

/* The last vector of a row, with zeros where it overlaps the whole vectors. */
OPH_INLINE vector only_tail(vector last, int64_t classes) {
    bits is_new = (bits)(*(const bits *)LANE_NUMBERS >= (real_bits)(LANES - classes % LANES));
    return (vector)((bits)last & is_new);
}

/* Combine the lanes as a tree, since a row waits for the result. */
#define FOLD_LANES(v, combined)                                      \
    ({                                                               \
        real lanes[LANES];                                           \
        AT(lanes) = (v);                                             \
        _Pragma("GCC unroll 4") for (int n = LANES / 2; n; n /= 2)   \
            for (int i = 0; i < n; i++) {                            \
                real a = lanes[i], b = lanes[i + n];                 \
                lanes[i] = (combined);                               \
            }                                                        \
        lanes[0];                                                    \
    })

OPH_INLINE void find_range(const real *x, int64_t classes, real *lowest, real *highest) {
    vector low[GANG], high[GANG];
    EACH(u, GANG) low[u] = high[u] = AT(x + classes - LANES);
    int64_t i = 0;
    for (; i + STRIDE <= classes; i += STRIDE) EACH(u, GANG) {
        vector v = AT(x + i + u * LANES);
        low[u] = lower(low[u], v), high[u] = higher(high[u], v);
    }
    for (; i + LANES <= classes; i += LANES)
        low[0] = lower(low[0], AT(x + i)), high[0] = higher(high[0], AT(x + i));
    *lowest = FOLD_LANES(lower(lower(low[0], low[1]), lower(low[2], low[3])), a < b ? a : b);
    *highest =
        FOLD_LANES(higher(higher(high[0], high[1]), higher(high[2], high[3])), a > b ? a : b);
}

/* Store exp((x - peak) * scale) for `count` vectors, and return their sum. */
OPH_INLINE vector store_powers(const real *x, real *y, int count, real peak, real scale,
                               int is_moderate) {
    vector v[GANG] = {0};
    EACH(u, count) v[u] = (AT(x + u * LANES) - peak) * scale;
    exp_in_place(v, count, is_moderate);
    EACH(u, count) AT(y + u * LANES) = v[u];
    if (count == 1) return v[0];
    return (v[0] + v[1]) + (v[2] + v[3]);
}

OPH_INLINE real sum_powers(const real *x, real *y, int64_t classes, real peak, real scale,
                           int is_moderate) {
    int64_t last = classes - LANES;
    vector part = only_tail(store_powers(x + last, y + last, 1, peak, scale, is_moderate), classes);
    double total = 0;
    for (int64_t i = 0; i <= last; part = splat(0)) {
        int64_t end = smaller(i + LONGEST_SUM, classes);
        for (; i + STRIDE <= end; i += STRIDE) {
            /* The next row arrives meanwhile: its range has no arithmetic to wait behind. */
            for (int at = 0; at < STRIDE; at += 64 / REAL_BYTES) {
                __builtin_prefetch(x + classes + i + at);
                __builtin_prefetch(y + classes + i + at, 1);
            }
            part += store_powers(x + i, y + i, GANG, peak, scale, is_moderate);
        }
        for (; i + LANES <= end; i += LANES)
            part += store_powers(x + i, y + i, 1, peak, scale, is_moderate);
        total += FOLD_LANES(part, a + b);
    }
    return total;
}

static void softmax_row(const real *x, real *y, int64_t classes, real scale, int is_log) {
    real lowest, highest;
    find_range(x, classes, &lowest, &highest);
    /* A NaN may upset the range, but it reaches the total, and so the whole row. */
    real peak = scale < 0 ? lowest : highest;
    real total = scale == 1 && highest - lowest < 87 ? sum_powers(x, y, classes, peak, 1, 1)
                                                     : sum_powers(x, y, classes, peak, scale, 0);
    int64_t last = classes - LANES;
    if (is_log) {
        real log_total = log(total);
        for (int64_t i = 0; i < last; i += LANES)
            AT(y + i) = (AT(x + i) - peak) * scale - log_total;
        AT(y + last) = (AT(x + last) - peak) * scale - log_total;
    } else {
        real inverse = 1 / total;
        vector tail = AT(y + last);
        _Pragma("GCC unroll 4") for (int64_t i = 0; i < last; i += LANES) AT(y + i) *= inverse;
        AT(y + last) = tail * inverse;
    }
}

/* What the gradient sums over the classes, and the gradient given that sum. */
OPH_INLINE vector term(vector g, vector y, int is_log) {
    if (is_log) return g;
    return g * y;
}

OPH_INLINE vector slope(vector g, vector y, vector total, real scale, int is_log) {
    if (!is_log) return y * (g - total) * scale;
    exp_in_place(&y, 1, 0);
    return (g - y * total) * scale;
}

OPH_INLINE void gradient_row(const real *g, const real *y, real *d, int64_t classes, real scale,
                             int is_log) {
    int64_t last = classes - LANES;
    double total = 0;
    vector tail = only_tail(term(AT(g + last), AT(y + last), is_log), classes);
    for (int64_t i = 0; i <= last; tail = splat(0)) {
        vector parts[GANG] = {tail};
        int64_t end = smaller(i + LONGEST_SUM, classes);
        for (; i + STRIDE <= end; i += STRIDE)
            EACH(u, GANG) parts[u] += term(AT(g + i + u * LANES), AT(y + i + u * LANES), is_log);
        for (; i + LANES <= end; i += LANES) parts[0] += term(AT(g + i), AT(y + i), is_log);
        total += FOLD_LANES((parts[0] + parts[1]) + (parts[2] + parts[3]), a + b);
    }
    vector sum = splat(total);
    for (int64_t i = 0; i < last; i += LANES)
        AT(d + i) = slope(AT(g + i), AT(y + i), sum, scale, is_log);
    AT(d + last) = slope(AT(g + last), AT(y + last), sum, scale, is_log);
}
