/* Fourier transforms from real rows to interleaved complex ones, and back, LANES rows at a time.
 *
 * A real row of even length is read as half as many complex numbers. Pairing two rows would save
 * the same work, but a NaN or a large value in one would spoil the other. */
#include <stdlib.h>

#include "fourier_passes.h"

enum { TASK_NUMBERS = 4096 }; /* enough to pay for a task's allocation */

/* `in` and `out` do not overlap. `length`, at least 1, counts the numbers of a row. The complex
 * transform has m points: half the length if that is even, or else all of it. */
typedef struct {
    const real *in;
    real *out;
    int64_t rows, length, is_inverse;
    const root *roots;      /* the first `length` powers of exp(-2 pi i / length) */
    const int32_t *radices; /* 2, 4, 8 or odd, at most LARGEST_RADIX; their product is m */
    const int32_t *places;  /* where the passes leave each of the m frequencies, and then m */
} job;

/* From frequencies k and m - k of the complex transform, those of the real row; w is root k.
 * With its inputs exchanged, the same step prepares an inverse transform. */
OPH_INLINE void untangle(cvector a, cvector b, root w, cvector *low, cvector *high) {
    cvector even = scaled(plus(a, conjugate(b)), 0.5);
    cvector odd = times(over_i(scaled(minus(a, conjugate(b)), 0.5)), w);
    *high = (cvector){even.re - odd.re, odd.im - even.im};
    *low = plus(even, odd);
}

/* Complete the spectrum of a real row: frequency length - k is the conjugate of frequency k. */
static void mirror_row(real *row, int64_t length) {
    int64_t k = length / 2 + 1;
    for (; k + LANES / 2 <= length; k += LANES / 2)
        *(vector *)(row + 2 * k) = mirrored(row + 2 * (length - k + 1) - LANES);
    for (; k < length; k++) {
        row[2 * k] = row[2 * (length - k)];
        row[2 * k + 1] = -row[2 * (length - k) + 1];
    }
}

/* The real part of an inverse transform depends only on the sums of frequency k and the conjugate
 * of frequency length - k. Frequencies 0 and length / 2 count as reals, and share a place. */
static void fold_row(const real *row, real *folded, int64_t length) {
    folded[0] = row[0] + row[length];
    folded[1] = row[0] - row[length];
    int64_t k = 1;
    for (; 2 * k + LANES <= length; k += LANES / 2)
        *(vector *)(folded + 2 * k) =
            *(const vector *)(row + 2 * k) + mirrored(row + 2 * (length - k + 1) - LANES);
    for (; 2 * k < length; k++) {
        folded[2 * k] = row[2 * k] + row[2 * (length - k)];
        folded[2 * k + 1] = row[2 * k + 1] - row[2 * (length - k) + 1];
    }
}

static void forward(const job *plan, cvector *x, int64_t first, int64_t rows) {
    int64_t length = plan->length, half = length / 2;
    const int32_t *places = plan->places;
    const real *in = plan->in + first * length;
    real *out = plan->out + first * 2 * length;
    if (length % 2) {
        load_rows(x, length, REALS, in, rows, length);
        for (int64_t k = 0; k < length; k++) x[k].im = (vector){0};
        transform_lanes(x, length, plan->radices, plan->roots, 1);
    } else {
        load_rows(x, half, PAIRS, in, rows, length);
        transform_lanes(x, half, plan->radices, plan->roots, 2);
        x[half] = (cvector){.re = x[0].re - x[0].im};
        x[0] = (cvector){.re = x[0].re + x[0].im};
        for (int64_t k = 1; 2 * k <= half; k++) {
            cvector *low = x + places[k], *high = x + places[half - k];
            untangle(*low, *high, plan->roots[k], low, high);
        }
    }
    store_rows(x, places, half + 1, PAIRS, out, rows, 2 * length);
    for (int64_t r = 0; r < rows; r++) mirror_row(out + r * 2 * length, length);
}

static void inverse(const job *plan, cvector *x, int64_t first, int64_t rows) {
    int64_t length = plan->length, half = length / 2;
    const real *in = plan->in + first * 2 * length;
    real *out = plan->out + first * length;
    if (length % 2) {
        load_rows(x, length, PAIRS, in, rows, 2 * length);
        for (int64_t k = 0; k < length; k++) x[k].im = -x[k].im;
        transform_lanes(x, length, plan->radices, plan->roots, 1);
        store_rows(x, plan->places, length, REALS, out, rows, length);
        return;
    }
    for (int64_t r = 0; r < rows; r++) fold_row(in + r * 2 * length, out + r * length, length);
    load_rows(x, half, PAIRS, out, rows, length);
    for (int64_t k = 1; 2 * k <= half; k++)
        untangle(x[half - k], x[k], plan->roots[k], x + k, x + half - k);
    transform_lanes(x, half, plan->radices, plan->roots, 2);
    store_rows(x, plan->places, half, PAIRS, out, rows, length);
}

static int64_t rows_per_task(const job *plan) {
    return LANES * (1 + TASK_NUMBERS / (LANES * plan->length));
}

static int transform_task(void *closure, int64_t index) {
    const job *plan = closure;
    int64_t points = plan->length % 2 ? plan->length : plan->length / 2 + 1;
    cvector *x = aligned_alloc(sizeof *x, points * sizeof *x);
    if (!x) return OPH_NO_MEMORY;
    int64_t first = index * rows_per_task(plan), end = first + rows_per_task(plan);
    for (; first < end && first < plan->rows; first += LANES) {
        int64_t rows = plan->rows - first < LANES ? plan->rows - first : LANES;
        (plan->is_inverse ? inverse : forward)(plan, x, first, rows);
    }
    free(x);
    return OPH_OK;
}

static int transform_rows(job plan) {
    int64_t tasks = (plan.rows + rows_per_task(&plan) - 1) / rows_per_task(&plan);
    return oph_parallel_for(transform_task, &plan, tasks, 4 * plan.rows * plan.length);
}
