/* Winograd's F(4, 3) along one axis: 4 outputs of a 3-tap filter from 6 products, where the plain
 * sum needs 12. Applied to both axes, it is 36 for 144.
 *
 * The points are 0, +-A, +-B and infinity. With A B = 1 the rounding error is about a quarter of
 * that of the usual 1 and 2. The divisors of the interpolation are in the output's form, where they
 * cost nothing. Each function reads and writes every `step`th vector. */

#define A 0.70710678118654752f
#define B 1.41421356237309505f
#define OVER_A (-1 / 1.5f) /* 1 / (2 A^2 (A^2 - B^2)) */
#define OVER_B (1 / 6.0f)

OPH_INLINE void input_form(const vec *d, int from, vec *t, int to) {
    vec d1 = d[from], d2 = d[2 * from], d3 = d[3 * from], d4 = d[4 * from];
    vec even_a = d4 - 2.0f * d2, odd_a = d3 - 2.0f * d1;
    vec even_b = d4 - 0.5f * d2, odd_b = d3 - 0.5f * d1;
    t[0] = d[0] + d4 - 2.5f * d2;
    t[to] = even_a + A * odd_a, t[2 * to] = even_a - A * odd_a;
    t[3 * to] = even_b + B * odd_b, t[4 * to] = even_b - B * odd_b;
    t[5 * to] = d1 + d[5 * from] - 2.5f * d3;
}

/* The filter, as a polynomial, at one of the points. */
OPH_INLINE vec weight_form(int point, vec g0, vec g1, vec g2) {
    if (point == 0 || point == 5) return point ? g2 : g0;
    vec even = g0 + (point < 3 ? 0.5f : 2.0f) * g2;
    return even + (point % 2 ? 1 : -1) * (point < 3 ? A : B) * g1;
}

OPH_INLINE void output_form(const vec *m, int from, vec *y, int to) {
    vec sum_a = m[from] + m[2 * from], gap_a = m[from] - m[2 * from];
    vec sum_b = m[3 * from] + m[4 * from], gap_b = m[3 * from] - m[4 * from];
    y[0] = m[0] + OVER_A * sum_a + OVER_B * sum_b;
    y[to] = OVER_A * A * gap_a + OVER_B * B * gap_b;
    y[2 * to] = OVER_A / 2 * sum_a + OVER_B * 2 * sum_b;
    y[3 * to] = m[5 * from] + OVER_A * A / 2 * gap_a + OVER_B * B * 2 * gap_b;
}

/* The transposes of the last two, for the weights' gradient. */
OPH_INLINE void output_form_transposed(const vec *y, int from, vec *m, int to) {
    vec y0 = y[0], y1 = y[from], y2 = y[2 * from], y3 = y[3 * from];
    vec even_a = OVER_A * (y0 + 0.5f * y2), odd_a = y1 + 0.5f * y3;
    vec even_b = OVER_B * (y0 + 2.0f * y2), odd_b = y1 + 2.0f * y3;
    m[0] = y0, m[5 * to] = y3;
    m[to] = even_a + OVER_A * A * odd_a, m[2 * to] = even_a - OVER_A * A * odd_a;
    m[3 * to] = even_b + OVER_B * B * odd_b, m[4 * to] = even_b - OVER_B * B * odd_b;
}

OPH_INLINE void weight_form_transposed(const vec *u, int from, vec *g, int to) {
    vec sum_a = u[from] + u[2 * from], sum_b = u[3 * from] + u[4 * from];
    g[0] = u[0] + sum_a + sum_b;
    g[to] = A * (u[from] - u[2 * from]) + B * (u[3 * from] - u[4 * from]);
    g[2 * to] = u[5 * from] + 0.5f * sum_a + 2.0f * sum_b;
}

#undef A
#undef B
#undef OVER_A
#undef OVER_B
