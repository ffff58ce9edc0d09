/* The layers in which a channel depends on itself alone: depthwise convolution, and the epilogue
 * as a layer of its own. */

typedef struct {
    int64_t extent, kernel, stride, dilate, pad, out;
} Axis;

typedef struct {
    int64_t count, channels;
    Axis y, x;
} Depthwise;

enum { RUN_PIXELS = 7, MOST_DEPTHWISE_TAPS = 121, TAP_FLOATS = 32 }; /* as in depthwise.py */

typedef struct {
    const Depthwise *d;
    const float *in, *taps, *zeros;
    Epilogue epilogue;
} DepthwiseJob;

/* Both vectors of a cache line are used at once: with a power of two of channels, pixels share a
 * few sets of the cache, and the line would be gone before its other half was read. */
OPH_INLINE void filter_run(int vectors, int lanes, const float *in, const int64_t *offsets,
                           int64_t tap_count, const float *taps, const Epilogue *e,
                           const int64_t *targets, int used, int64_t channel) {
    vec sums[2][RUN_PIXELS];
    __asm__("" : "+r"(in)); /* or GCC adds the channel to every offset again */
    UNROLLED for (int j = 0; j < vectors; j++)
        UNROLLED for (int i = 0; i < RUN_PIXELS; i++) sums[j][i] = (vec){0};
    for (int64_t tap = 0; tap < tap_count; tap++, offsets += RUN_PIXELS, taps += TAP_FLOATS) {
        vec weights[2];
        UNROLLED for (int j = 0; j < vectors; j++) weights[j] = load(taps + j * WIDTH);
        UNROLLED for (int i = 0; i < RUN_PIXELS; i++)
            UNROLLED for (int j = 0; j < vectors; j++)
                sums[j][i] += load_lanes(in + offsets[i] + j * WIDTH, lanes) * weights[j];
    }
    UNROLLED for (int j = 0; j < vectors; j++)
        finish(RUN_PIXELS, used, sums[j], e, targets, channel + j * WIDTH, lanes);
}

static int filter_line(void *closure, int64_t index) {
    const DepthwiseJob *job = closure;
    const Axis y = job->d->y, x = job->d->x;
    int64_t channels = job->d->channels, image = index / y.out;
    int64_t top = index % y.out * y.stride - y.pad;
    int64_t first_row = top < 0 ? smaller(ceil_div(-top, y.dilate), y.kernel) : 0;
    int64_t rows = smaller(y.kernel, ceil_div(larger(y.extent - top, 0), y.dilate)) - first_row;
    int64_t tap_count = larger(rows, 0) * x.kernel, pitch = x.extent * channels;
    const float *line = job->in + (image * y.extent + top + first_row * y.dilate) * pitch;
    int64_t offsets[MOST_DEPTHWISE_TAPS * RUN_PIXELS], targets[RUN_PIXELS];
    for (int i = 0; i < RUN_PIXELS; i++) targets[i] = i * channels;
    Epilogue e = job->epilogue;
    bool was_inside = false;
    for (int64_t first = 0; first < x.out; first += RUN_PIXELS) {
        int64_t left = first * x.stride - x.pad, used = smaller(RUN_PIXELS, x.out - first);
        int64_t right = left + (RUN_PIXELS - 1) * x.stride + (x.kernel - 1) * x.dilate;
        const float *in = line + left * channels;
        bool is_inside = left >= 0 && right < x.extent;
        for (int64_t k = 0; k < x.kernel && !(is_inside && was_inside); k++)
            for (int i = 0; i < RUN_PIXELS; i++) {
                int64_t column = i * x.stride + k * x.dilate, step = y.dilate * pitch;
                int64_t offset = column * channels;
                if ((uint64_t)(left + column) >= (uint64_t)x.extent)
                    offset = job->zeros - in, step = 0;
                for (int64_t row = 0; row < rows; row++, offset += step)
                    offsets[(row * x.kernel + k) * RUN_PIXELS + i] = offset;
            }
        was_inside = is_inside;
        e.out = job->epilogue.out + (index * x.out + first) * channels;
        if (e.residual) e.residual = job->epilogue.residual + (e.out - job->epilogue.out);
        for (int64_t c = 0; c < channels;) {
            int64_t block = c / TAP_FLOATS * y.kernel + first_row, rest = channels - c;
            const float *taps = job->taps + block * x.kernel * TAP_FLOATS + c % TAP_FLOATS;
#define RUN(vectors, lanes)                                                             \
    filter_run(vectors, lanes, in + c, offsets, tap_count, taps, &e, targets, used, c), \
        c += vectors * WIDTH
            if (rest >= 2 * WIDTH) RUN(2, WIDTH);
            else if (rest >= WIDTH) RUN(1, WIDTH);
            else RUN(1, rest);
#undef RUN
        }
    }
    return OPH_OK;
}

/* `taps` is (block, tap, TAP_FLOATS channels). `zeros` is room for one pixel. */
static int run_depthwise(const Depthwise *d, const float *in, const float *taps, Epilogue epilogue,
                         float *zeros) {
    memset(zeros, 0, d->channels * sizeof(float));
    DepthwiseJob job = {d, in, taps, zeros, epilogue};
    int64_t lines = d->count * d->y.out;
    return oph_parallel_for(filter_line, &job, lines, 4 * lines * d->x.out * d->channels);
}

typedef struct {
    const float *in, *centres;
    int64_t pixels, channels, pixels_per_task;
    Epilogue epilogue;
} AffineJob;

static int map_pixels(void *closure, int64_t index) {
    const AffineJob job = *(const AffineJob *)closure;
    int64_t first = index * job.pixels_per_task;
    int64_t stop = smaller(first + job.pixels_per_task, job.pixels);
    for (; first < stop; first += 2) {
        int64_t used = smaller(2, stop - first);
        int64_t targets[2] = {first * job.channels, (first + used - 1) * job.channels};
        for (int64_t c = 0; c < job.channels; c += WIDTH) {
            int lanes = smaller(WIDTH, job.channels - c);
            vec v[2];
            UNROLLED for (int i = 0; i < 2; i++)
                v[i] = load_lanes(job.in + targets[i] + c, lanes) - load(job.centres + c);
            finish(2, used, v, &job.epilogue, targets, c, lanes);
        }
    }
    return OPH_OK;
}

/* The epilogue of `in` less the centres, which are the fourth row of the terms. */
static int run_map(int64_t pixels, int64_t channels, const float *in, Epilogue e) {
    AffineJob job = {in, e.terms + 3 * e.pitch, pixels, channels, 2 * ceil_div(2048, channels), e};
    return oph_parallel_for(map_pixels, &job, ceil_div(pixels, job.pixels_per_task),
                            pixels * channels);
}
