/* The tasks of separable.c, for the type `real`. */

typedef OPH_VECTOR(real) TYPED(Wide);
typedef real TYPED(Narrow) __attribute__((vector_size(16), aligned(sizeof(real)), may_alias));

/* Four units of a row at a time. At the row's end they step back and overlap, so there is no tail.
 * `lanes` is the length of a unit, which the row must reach. */
#define SUM_BY(unit, lanes, ADD)                                                              \
    do {                                                                                      \
        int64_t x = 0, last = width - (lanes);                                                \
        for (; x + 3 * (lanes) <= last; x += 4 * (lanes)) SUM_AT(unit, x + k * (lanes), ADD); \
        if (x < width) SUM_AT(unit, smaller(x + k * (lanes), last), ADD);                     \
    } while (0)

#define EACH_OF_FOUR _Pragma("GCC unroll 4") for (int k = 0; k < 4; k++)
#define SUM_AT(unit, place, ADD)                                                      \
    do {                                                                              \
        unit total[4] = {0};                                                          \
        for (int64_t tap = 0; tap < taps; tap++) {                                    \
            const real *row = rows + (sources[tap] + shift) * stride;                 \
            EACH_OF_FOUR ADD(total[k], weights[tap], *(const unit *)(row + (place))); \
        }                                                                             \
        EACH_OF_FOUR *(unit *)(to + (place)) = total[k];                              \
    } while (0)

OPH_INLINE void TYPED(sum_taps)(const real *restrict rows, int64_t stride, int64_t shift,
                                const int64_t *restrict sources, const real *restrict weights,
                                int64_t taps, real *restrict to, int64_t width) {
    enum { NARROW_LANES = 16 / sizeof(real) };
    if (width >= LANES) SUM_BY(TYPED(Wide), LANES, ADD_VECTORS);
    else if (width >= NARROW_LANES) SUM_BY(TYPED(Narrow), NARROW_LANES, ADD_VECTORS);
    else SUM_BY(real, 1, ADD_SCALARS);
}

/* Row `index` of the axis's result. Source `s` is row `s + shift` of `rows`. */
OPH_INLINE void TYPED(sum_rows)(Axis axis, int64_t index, const real *rows, int64_t stride,
                                int64_t shift, real *to, int64_t width) {
    int64_t first = axis.starts[index], taps = axis.starts[index + 1] - first;
    const int64_t *sources = axis.sources + first;
    const real *weights = (const real *)axis.weights + first;
    /* Interpolation has two taps, and is worth its own loop. */
    if (taps == 2) TYPED(sum_taps)(rows, stride, shift, sources, weights, 2, to, width);
    else TYPED(sum_taps)(rows, stride, shift, sources, weights, taps, to, width);
}

/* `count` rows of the result from `first` on. `rows` begins at row `skipped` of the source. */
static void TYPED(resample_height)(Axis y, int64_t first, int64_t count, const real *rows,
                                   int64_t skipped, real *to, int64_t width) {
    int64_t index = first % y.to, shift = first / y.to * y.from - skipped;
    for (int64_t row = 0; row < count; row++) {
        TYPED(sum_rows)(y, index, rows, width, shift, to + row * width, width);
        if (++index == y.to) index = 0, shift += y.from;
    }
}

/* `space` has room for (x.from + x.to) * smaller(count, GROUP) elements. */
static void TYPED(resample_width)(Axis x, int64_t count, const real *rows, real *to, real *space) {
    int64_t pitch = smaller(count, GROUP), group = ceil_div(count, ceil_div(count, GROUP));
    real *columns = space, *sums = space + x.from * pitch;
    for (int64_t row = 0; row < count; row += group) {
        int64_t size = smaller(group, count - row);
        TYPED(transpose)(rows + row * x.from, x.from, columns, pitch, size, x.from);
        for (int64_t index = 0; index < x.to; index++) {
            if (size == GROUP)
                TYPED(sum_rows)(x, index, columns, GROUP, 0, sums + index * GROUP, GROUP);
            else
                TYPED(sum_rows)(x, index, columns, pitch, 0, sums + index * pitch, size);
        }
        /* A few rows at a time: all of them at once would evict each other's unfinished lines. */
        for (int64_t done = 0; done < size; done += 8) {
            int64_t top = larger(smaller(done, size - 8), 0);
            TYPED(transpose)(sums + top, pitch, to + (row + top) * x.to, x.to, x.to,
                             smaller(size, 8));
        }
    }
}

static int TYPED(height_first)(void *closure, int64_t task) {
    const Job *job = closure;
    Axis y = job->y, x = job->x;
    int64_t first = task * job->task_rows, count = smaller(job->task_rows, job->rows - first);
    real *out = (real *)job->out + first * x.to;
    if (!x.starts) {
        TYPED(resample_height)(y, first, count, job->data, 0, out, x.to);
        return OPH_OK;
    }
    void *allocation;
    real *space = allocate_lines(count * (2 * x.from + x.to) * sizeof(real), &allocation);
    if (!space) return OPH_NO_MEMORY;
    real *between = space + count * (x.from + x.to);
    if (y.starts) TYPED(resample_height)(y, first, count, job->data, 0, between, x.from);
    const real *rows = y.starts ? between : (const real *)job->data + first * x.from;
    TYPED(resample_width)(x, count, rows, out, space);
    free(allocation);
    return OPH_OK;
}

static int TYPED(width_first)(void *closure, int64_t task) {
    const Job *job = closure;
    Axis y = job->y, x = job->x;
    int64_t first = task * job->task_rows, count = smaller(job->task_rows, job->rows - first);
    real *out = (real *)job->out + first * x.to;
    if (!x.starts) {
        TYPED(resample_height)(y, first, count, job->data, 0, out, x.to);
        return OPH_OK;
    }
    /* The source rows that these rows read, widened to a whole group, which is no slower. */
    int64_t all = job->rows / y.to * y.from, top = all, bottom = 0;
    for (int64_t row = 0, index = first % y.to, shift = first / y.to * y.from; row < count; row++) {
        if (y.starts[index] < y.starts[index + 1]) {
            top = smaller(top, shift + y.sources[y.starts[index]]);
            bottom = larger(bottom, shift + y.sources[y.starts[index + 1] - 1] + 1);
        }
        if (++index == y.to) index = 0, shift += y.from;
    }
    int64_t needed = larger(bottom - top, 0);
    if (needed > GROUP * 3 / 4) needed = larger(needed, smaller(GROUP, all - top));

    int64_t spare = smaller(needed, GROUP) * (x.from + x.to);
    void *allocation;
    real *space = allocate_lines((spare + needed * x.to) * sizeof(real), &allocation);
    if (!space) return OPH_NO_MEMORY;
    const real *rows = (const real *)job->data + top * x.from;
    if (needed) TYPED(resample_width)(x, needed, rows, space + spare, space);
    TYPED(resample_height)(y, first, count, space + spare, top, out, x.to);
    free(allocation);
    return OPH_OK;
}

#undef SUM_BY
#undef SUM_AT
#undef EACH_OF_FOUR
#undef real
