/* The gradient of pooling, for pooling_body.h. */

typedef struct {
    const Geometry *geometry;
    const REAL *grad, *divisors;
    const INDEX *argmax;
    REAL *in_grad;
    int64_t in_plane, out_plane;
} Backward;

/* Share out one line of gradients over the cells of a line of the data. */
OPH_INLINE void NAME(share_along)(const Geometry *g, int64_t inner, int64_t stride,
                                  const REAL *restrict shares, REAL *restrict padded,
                                  int64_t live) {
    for (int64_t tap = 0; tap < g->x.kernel; tap++)
        for (int64_t x = 0; x < live; x++)
            for (int64_t channel = 0; channel < inner; channel++)
                padded[(x * stride + tap) * inner + channel] += shares[x * inner + channel];
}

static int NAME(share_sums)(const Backward *job, const REAL *grad, REAL *restrict in_grad) {
    const Geometry g = *job->geometry;
    int64_t inner = g.inner, length = g.x.extent * inner, live = live_windows(&g.x);
    int64_t padded = larger((live - 1) * g.x.stride + g.x.kernel, g.x.pad + g.x.extent) * inner;
    REAL *line = malloc((padded + live * inner) * sizeof(REAL));
    if (!line) return OPH_NO_MEMORY;
    REAL *shares = line + padded;
    const REAL *divisors = job->divisors + g.z.out + g.y.out, *cells = line + g.x.pad * inner;
    for (int64_t z = 0; z < g.z.out; z++) {
        for (int64_t y = 0; y < g.y.out; y++, grad += g.x.out * inner) {
            REAL scale = job->divisors[z] * job->divisors[g.z.out + y];
            for (int64_t x = 0; inner == 1 && x < live; x++)
                shares[x] = grad[x] / (scale * divisors[x]);
            for (int64_t x = 0; inner > 1 && x < live; x++)
                for (int64_t at = x * inner; at < (x + 1) * inner; at++)
                    shares[at] = grad[at] / (scale * divisors[x]);
            memset(line, 0, padded * sizeof(REAL));
            if (inner == 1 && g.x.stride == 1) NAME(share_along)(&g, 1, 1, shares, line, live);
            else if (inner == 1) NAME(share_along)(&g, 1, g.x.stride, shares, line, live);
            else NAME(share_along)(&g, inner, g.x.stride, shares, line, live);

            Span zs = covered(&g.z, z), ys = covered(&g.y, y);
            for (int64_t depth = zs.begin; depth < zs.end; depth++)
                for (int64_t row = ys.begin; row < ys.end; row++)
                    for (int64_t i = 0; i < length; i++)
                        in_grad[(depth * g.y.extent + row) * length + i] += cells[i];
        }
    }
    free(line);
    return OPH_OK;
}

/* One task for each plane, as windows overlap. */
static int NAME(backward_task)(void *closure, int64_t plane) {
    const Backward *job = closure;
    const REAL *grad = job->grad + plane * job->out_plane;
    REAL *restrict in_grad = job->in_grad + plane * job->in_plane;
    memset(in_grad, 0, job->in_plane * sizeof(REAL));
    if (!job->argmax) return NAME(share_sums)(job, grad, in_grad);
    const INDEX *argmax = job->argmax + plane * job->out_plane;
    for (int64_t i = 0, count = job->out_plane; i < count; i++)
        if (argmax[i] != NO_INDEX) in_grad[argmax[i]] += grad[i];
    return OPH_OK;
}

static int NAME(backward)(const Geometry *g, const REAL *grad, REAL *in_grad, const INDEX *argmax,
                          const REAL *divisors) {
    int64_t in_plane = g->z.extent * g->y.extent * g->x.extent * g->inner;
    Backward job = {
        g, grad, divisors, argmax, in_grad, in_plane, g->z.out * g->y.out * g->x.out * g->inner};
    return in_plane ? oph_parallel_for(NAME(backward_task), &job, g->planes, g->planes * in_plane)
                    : OPH_OK;
}
