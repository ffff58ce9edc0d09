/* The softmax down STRIDE columns of a tile whose rows are `pitch` apart, and its gradient. */

enum { LONGEST_COLUMN_SUM = 64 /* longer sums go on in float64 */ };

/* Sum `value`, an expression of the vector's place `at` in the tile, down the columns. */
#define SUM_COLUMNS(totals, classes, pitch, value)                              \
    do {                                                                        \
        double wide[STRIDE] = {0};                                              \
        for (int64_t top = 0; top < (classes); top += LONGEST_COLUMN_SUM) {     \
            EACH(u, GANG) totals[u] = splat(0);                                 \
            int64_t end = smaller(top + LONGEST_COLUMN_SUM, classes);           \
            for (int64_t c = top; c < end; c++) EACH(u, GANG) {                 \
                int64_t at = c * (pitch) + u * LANES;                           \
                totals[u] += (value);                                           \
            }                                                                   \
            if ((classes) <= LONGEST_COLUMN_SUM) break;                         \
            real sums[STRIDE];                                                  \
            EACH(u, GANG) AT(sums + u * LANES) = totals[u];                     \
            for (int i = 0; i < STRIDE; i++) sums[i] = wide[i] += sums[i];      \
            EACH(u, GANG) totals[u] = AT(sums + u * LANES);                     \
        }                                                                       \
    } while (0)

/* Fills `y`, and overwrites `x`. */
static void softmax_columns(real *x, real *y, int64_t classes, int64_t pitch, real scale,
                            int is_log) {
    vector peaks[GANG], totals[GANG] = {0};
    EACH(u, GANG) peaks[u] = AT(x + u * LANES);
    for (int64_t c = 1; c < classes; c++) EACH(u, GANG) {
        vector v = AT(x + c * pitch + u * LANES);
        peaks[u] = scale < 0 ? lower(peaks[u], v) : higher(peaks[u], v);
    }
    for (int64_t c = 0; c < classes; c++) {
        vector v[GANG];
        real *from = x + c * pitch, *to = y + c * pitch;
        EACH(u, GANG) v[u] = (AT(from + u * LANES) - peaks[u]) * scale;
        if (is_log) EACH(u, GANG) AT(from + u * LANES) = v[u];
        exp_in_place(v, GANG, 0);
        EACH(u, GANG) AT(to + u * LANES) = v[u];
    }
    SUM_COLUMNS(totals, classes, pitch, AT(y + at));
    if (is_log) EACH(u, GANG) totals[u] = logarithm(totals[u]);
    else EACH(u, GANG) totals[u] = 1 / totals[u];
    for (int64_t c = 0; c < classes; c++) EACH(u, GANG) {
        int64_t at = c * pitch + u * LANES;
        AT(y + at) = is_log ? AT(x + at) - totals[u] : AT(y + at) * totals[u];
    }
}

/* The gradient takes the place of `y`. */
OPH_INLINE void gradient_columns(const real *g, real *y, int64_t classes, int64_t pitch, real scale,
                                 int is_log) {
    vector totals[GANG] = {0};
    SUM_COLUMNS(totals, classes, pitch, term(AT(g + at), AT(y + at), is_log));
    for (int64_t c = 0; c < classes; c++) EACH(u, GANG) {
        int64_t at = c * pitch + u * LANES;
        AT(y + at) = slope(AT(g + at), AT(y + at), totals[u], scale, is_log);
    }
}
