/* The kernels of leaky_relu.py. No output overlaps an input. Define REAL_BYTES first. */
#include "../common/loops.h"
#include "../common/partial_vector.h"

enum { BLOCK = 8192 };

/* Scale `values` where `data` is not positive. The `count` slopes take turns, `run` values each. */
typedef struct {
    const real *data, *values, *slopes;
    real *out;
    int64_t size, count, run;
} Leak;

OPH_INLINE void leak_values(Leak job, int64_t at, vector slope, int lanes) {
    vector value = load_lanes(job.values + at, lanes);
    bits is_positive = (bits)(load_lanes(job.data + at, lanes) > 0);
    store_lanes(job.out + at, choose(is_positive, value, value * slope), lanes);
}

static int leak_task(void *closure, int64_t block) {
    Leak job = *(const Leak *)closure;
    int64_t at = block * BLOCK, end = smaller(at + BLOCK, job.size);
    while (at < end) {
        int64_t index = at / job.run % job.count;
        int64_t stop =
            smaller(end, at + (job.run == 1 ? job.count - index : job.run - at % job.run));
        const real *slopes = job.slopes + index;
        if (job.run == 1) {
            for (; at + LANES <= stop; at += LANES, slopes += LANES)
                leak_values(job, at, AT(slopes), LANES);
            for (; at < stop; at++) leak_values(job, at, splat(*slopes++), 1);
        } else {
            vector slope = splat(*slopes);
            for (; at + LANES <= stop; at += LANES) leak_values(job, at, slope, LANES);
            for (; at < stop; at++) leak_values(job, at, slope, 1);
        }
    }
    return OPH_OK;
}

static int run_leak(Leak job) {
    return oph_parallel_for(leak_task, &job, ceil_div(job.size, BLOCK), job.size);
}

/* For each plane of `run` values, the sum of `grad * data` where `data` is not positive. */
typedef struct {
    const real *grad, *data;
    double *out;
    int64_t planes, run;
} SlopeSums;

typedef double wide __attribute__((vector_size(LANES * sizeof(double))));

OPH_INLINE int64_t planes_in_task(const SlopeSums *job) { return 1 + BLOCK / (job->run + 1); }

OPH_INLINE vector slope_terms(vector g, vector x) { return choose((bits)(x > 0), splat(0), g * x); }

static int slope_sums_task(void *closure, int64_t task) {
    const SlopeSums *job = closure;
    int64_t step = planes_in_task(job), run = job->run;
    for (int64_t plane = task * step; plane < smaller((task + 1) * step, job->planes); plane++) {
        const real *g = job->grad + plane * run, *x = job->data + plane * run;
        wide lanes = {0};
        double total = 0;
        int64_t i = 0;
        for (; i + LANES <= run; i += LANES)
            lanes += __builtin_convertvector(slope_terms(AT(g + i), AT(x + i)), wide);
        for (int lane = 0; i && lane < LANES; lane++) total += lanes[lane];
        for (; i < run; i++) total += slope_terms(splat(g[i]), splat(x[i]))[0];
        job->out[plane] = total;
    }
    return OPH_OK;
}

static int run_slope_sums(SlopeSums job) {
    int64_t tasks = ceil_div(job.planes, planes_in_task(&job));
    return oph_parallel_for(slope_sums_task, &job, tasks, job.planes * job.run);
}

#if REAL_BYTES == 8
OPH_INLINE vector exp_minus_one(vector x) {
    for (int i = 0; i < LANES; i++) x[i] = expm1(x[i]);
    return x;
}

OPH_INLINE vector error_function(vector x) {
    for (int i = 0; i < LANES; i++) x[i] = erf(x[i]);
    return x;
}
#endif

/* gelu, or else an elu with the factors `up` and `down`. With a `grad`, the gradient instead. */
typedef struct {
    const real *data, *grad;
    real *out;
    int64_t size;
    int is_gelu;
    real up, down;
} Curve;

OPH_INLINE void curve_values(int is_gelu, int is_gradient, Curve job, int64_t at, int lanes) {
    const real half = 0.5, root_half = 0.70710678118654752, normal_peak = 0.39894228040143268;
    vector x = load_lanes(job.data + at, lanes), y, power = x;
    if (is_gelu) power *= -half * x;
    if (is_gradient) exp_in_place(&power, 1, 0);
    if (is_gelu) {
        vector mass = half + half * error_function(x * root_half);
        y = x * mass;
        if (is_gradient) y = mass + x * (normal_peak * power);
    } else if (is_gradient) {
        y = choose((bits)(x > 0), splat(job.up), job.down * power);
    } else {
        y = choose((bits)(x > 0), job.up * x, job.down * exp_minus_one(lower(splat(1), x)));
    }
    if (is_gradient) y *= load_lanes(job.grad + at, lanes);
    store_lanes(job.out + at, y, lanes);
}

OPH_INLINE int curve_block(int is_gelu, int is_gradient, Curve job, int64_t block) {
    int64_t at = block * BLOCK, end = smaller(at + BLOCK, job.size);
    for (; at + LANES <= end; at += LANES) curve_values(is_gelu, is_gradient, job, at, LANES);
    if (at < end) curve_values(is_gelu, is_gradient, job, at, end - at);
    return OPH_OK;
}

static int curve_task(void *closure, int64_t block) {
    Curve job = *(const Curve *)closure;
    if (job.is_gelu)
        return job.grad ? curve_block(1, 1, job, block) : curve_block(1, 0, job, block);
    return job.grad ? curve_block(0, 1, job, block) : curve_block(0, 0, job, block);
}

static int run_curve(Curve job) {
    return oph_parallel_for(curve_task, &job, ceil_div(job.size, BLOCK), 8 * job.size);
}
