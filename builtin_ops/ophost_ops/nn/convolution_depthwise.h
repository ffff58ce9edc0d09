/* The body of convolution_depthwise.c, which includes this once per type. */

typedef struct {
    const Route *route;
    int64_t planes, share;
    const REAL *in, *other, *bias; /* `other` is the weight, or for its gradient the features */
    REAL *out;
} TYPED(Job);

/* Constant steps let the compiler use vectors. */
OPH_INLINE void TYPED(move)(REAL *restrict to, int64_t to_step, const REAL *restrict from,
                            int64_t from_step, int64_t count) {
    if (to_step == 1 && from_step == 1 && count >= LANES) {
        for (int64_t i = 0; i < count - LANES; i += LANES) {
            *(VECTOR *)(to + i) = *(const VECTOR *)(from + i);
            __asm__ volatile(""); /* or it becomes a call of memcpy */
        }
        *(VECTOR *)(to + count - LANES) = *(const VECTOR *)(from + count - LANES);
    } else if (from_step == 2) {
        for (int64_t i = 0; i < count; i++) to[i * to_step] = from[2 * i];
    } else {
        for (int64_t i = 0; i < count; i++) to[i * to_step] = from[i * from_step];
    }
}

static void TYPED(pack)(const Run *runs, const Side *side, const REAL *plane, REAL *cells) {
    for (const Run *run = runs; run < runs + side->run_count; run++)
        TYPED(move)(cells + run->cell, 1, plane + run->pixel, side->step, run->count);
}

/* Spreads the fetching of a plane over some arithmetic. */
typedef struct {
    const char *next, *end;
} TYPED(Fetch);

OPH_INLINE void TYPED(fetch)(TYPED(Fetch) *f, int lines) {
    for (int i = 0; i < lines && f->next < f->end; i++, f->next += 64)
        __builtin_prefetch(f->next, 0, 2);
}

/* Loads across cache lines are what limits the general loop. Here one serves `side` rows. */
OPH_INLINE void TYPED(filter_square)(int side, const Route *r, const REAL *source,
                                     const REAL *weight, REAL bias, REAL *out, TYPED(Fetch) next) {
    const Tap *taps = AT(r, Tap, taps_at);
    int64_t height = r->height, width = r->width, pitch = r->pitch;
    TYPED(Fetch) below = {(char *)(out + TALL * width), (char *)(out + 2 * height * width)};
    source += taps[0].cell + AT(r, Run, result.runs_at)->cell;
    REAL weights[5 * 5];
    for (int tap = 0; tap < side * side; tap++) weights[tap] = weight[taps[tap].weight];
    /* The last tile of each axis steps back to overlap the one before. */
    for (int64_t top = 0; top < height; top += TALL)
        for (int64_t left = 0; left < width; left += LANES) {
            int64_t y = smaller(top, height - TALL), x = smaller(left, width - LANES);
            TYPED(fetch)(&next, OPH_VECTOR_BYTES / 8);
            TYPED(fetch)(&below, OPH_VECTOR_BYTES / 8);
            REAL __attribute__((vector_size(OPH_VECTOR_BYTES))) sums[TALL], column[5];
            UNROLLED for (int i = 0; i < TALL; i++) sums[i] = (VECTOR){0} + bias;
            _Pragma("GCC unroll 1") for (int j = 0; j < side; j++) {
                const REAL *from = source + y * pitch + x + j;
                UNROLLED for (int k = 0; k < side; k++)
                    column[k] = weights[k * side + j] - (VECTOR){0};
                UNROLLED for (int i = 0; i < TALL + side - 1; i++, from += pitch) {
                    REAL __attribute__((vector_size(OPH_VECTOR_BYTES))) line =
                        *(const VECTOR *)from;
                    UNROLLED for (int k = 0; k < side; k++)
                        if (i >= k && i - k < TALL) sums[i - k] += line * column[k];
                }
            }
            UNROLLED for (int i = 0; i < TALL; i++)
                *(VECTOR *)(out + (y + i) * width + x) = sums[i];
        }
}

static int TYPED(filter_planes)(void *closure, int64_t index) {
    const TYPED(Job) *job = closure;
    const Route *r = job->route;
    const Tap *taps = AT(r, Tap, taps_at);
    const int64_t *bounds = AT(r, int64_t, bounds_at), lines = GANG * OPH_VECTOR_BYTES / 64;
    REAL *source = calloc(r->source.cells + r->result.cells, sizeof(REAL));
    if (!source) return OPH_NO_MEMORY;
    REAL *result = source + r->source.cells;
    int64_t first = index * job->share;
    for (int64_t plane = first; plane < smaller(first + job->share, job->planes); plane++) {
        const REAL *in = job->in + plane * r->source.pixels;
        const REAL *weight = job->other + plane % r->channels * r->tap_count;
        REAL *out = job->out + plane * r->result.pixels;
        REAL bias = job->bias ? job->bias[plane % r->channels] : 0;
        TYPED(pack)(AT(r, Run, source.runs_at), &r->source, in, source);
        TYPED(Fetch) next = {(char *)(in + r->source.pixels), (char *)(in + 2 * r->source.pixels)};
        if (r->side && r->height >= TALL && r->width >= LANES) {
            if (r->side == 3) TYPED(filter_square)(3, r, source, weight, bias, out, next);
            else TYPED(filter_square)(5, r, source, weight, bias, out, next);
            continue;
        }
        TYPED(Fetch) own = {(char *)out, (char *)(out + r->result.pixels)};
        for (int64_t grid = 0; grid < r->grids; grid++)
            for (int64_t cell = 0; cell < r->grid_size; cell += GANG * LANES) {
                TYPED(fetch)(&next, lines * r->source.step * r->source.step);
                TYPED(fetch)(&own, lines);
                REAL __attribute__((vector_size(OPH_VECTOR_BYTES))) sums[GANG];
                UNROLLED for (int i = 0; i < GANG; i++) sums[i] = (VECTOR){0} + bias;
                for (const Tap *tap = taps + bounds[grid]; tap < taps + bounds[grid + 1]; tap++) {
                    const VECTOR *from = (const VECTOR *)(source + tap->cell + cell);
                    UNROLLED for (int i = 0; i < GANG; i++)
                        sums[i] += weight[tap->weight] * from[i];
                }
                VECTOR *to = (VECTOR *)(result + grid * r->grid_size + cell);
                UNROLLED for (int i = 0; i < GANG; i++) to[i] = sums[i];
            }
        const Run *runs = AT(r, Run, result.runs_at);
        for (const Run *run = runs; run < runs + r->result.run_count; run++)
            TYPED(move)(out + run->pixel, r->result.step, result + run->cell, 1, run->count);
    }
    free(source);
    return OPH_OK;
}

static int TYPED(filter_all)(const Route *r, int64_t planes, const REAL *in, const REAL *weight,
                             const REAL *bias, REAL *out) {
    /* Several planes share a task's buffers, whose padding is zeroed once. */
    int64_t share = smaller(8, planes / 16), small = ceil_div(16384, r->source.cells);
    TYPED(Job) job = {r, planes, share > small ? share : small, in, weight, bias, out};
    return oph_parallel_for(TYPED(filter_planes), &job, ceil_div(planes, job.share),
                            planes * r->source.cells * 4);
}

static int TYPED(correlate_channel)(void *closure, int64_t channel) {
    const TYPED(Job) *job = closure;
    const Route *r = job->route;
    const Tap *taps = AT(r, Tap, taps_at);
    size_t bytes =
        r->tap_count * sizeof(double) + (r->source.cells + r->result.cells) * sizeof(REAL);
    double *totals = calloc(bytes, 1);
    if (!totals) return OPH_NO_MEMORY;
    REAL *source = (REAL *)(totals + r->tap_count), *factors = source + r->source.cells;
    for (int64_t plane = channel; plane < job->planes; plane += r->channels) {
        TYPED(pack)(AT(r, Run, source.runs_at), &r->source, job->in + plane * r->source.pixels,
                    source);
        TYPED(pack)(AT(r, Run, result.runs_at), &r->result, job->other + plane * r->result.pixels,
                    factors);
        for (int64_t first = 0; first < r->tap_count; first += 3) {
            REAL __attribute__((vector_size(OPH_VECTOR_BYTES))) sums[3][2] = {0};
            const REAL *from[3];
            UNROLLED for (int t = 0; t < 3; t++)
                from[t] = source + taps[smaller(first + t, r->tap_count - 1)].cell;
            for (int64_t cell = 0; cell < r->grid_size; cell += 2 * LANES)
                UNROLLED for (int i = 0; i < 2; i++)
                    UNROLLED for (int t = 0; t < 3; t++)
                        sums[t][i] +=
                            ((VECTOR *)(factors + cell))[i] * ((const VECTOR *)(from[t] + cell))[i];
            UNROLLED for (int t = 0; t < 3; t++)
                if (first + t < r->tap_count)
                    totals[first + t] += TYPED(vector_sum)(sums[t][0] + sums[t][1]);
        }
    }
    for (int64_t tap = 0; tap < r->tap_count; tap++)
        job->out[channel * r->tap_count + tap] = totals[tap];
    free(totals);
    return OPH_OK;
}

static int TYPED(correlate_all)(const Route *r, int64_t planes, const REAL *images,
                                const REAL *features, REAL *weight) {
    TYPED(Job) job = {r, planes, 0, images, features, NULL, weight};
    return oph_parallel_for(TYPED(correlate_channel), &job, r->channels,
                            planes * r->source.cells * 4);
}
