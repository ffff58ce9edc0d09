/* The layers in which a channel depends on itself alone: depthwise convolution, and the epilogue
 * as a layer of its own. */

typedef struct {
    int64_t extent, kernel, stride, dilate, pad, out;
} Axis;

typedef struct {
    int64_t count, channels;
    Axis y, x;
} Depthwise;

enum { RUN_PIXELS = 7, MOST_DEPTHWISE_TAPS = 121 }; /* the latter as in depthwise.py */

typedef struct {
    const Depthwise *d;
    const float *in, *taps, *zeros;
    Epilogue epilogue;
} DepthwiseJob;

/* A run of outputs, from `lines` lines of pointers to pixels. Neighbours share what they load. */
OPH_INLINE void filter_vector(int size, int stride, int64_t lines, const float **pixels,
                              const float *taps, int64_t channels, int64_t channel, int lanes,
                              vec *sums) {
    int span = (RUN_PIXELS - 1) * stride + size;
    UNROLLED for (int i = 0; i < RUN_PIXELS; i++) sums[i] = (vec){0};
    _Pragma("GCC unroll 1") for (int64_t line = 0; line < lines; line++, pixels += span) {
        vec weights[5];
        UNROLLED for (int k = 0; k < size; k++, taps += channels)
            weights[k] = load_lanes(taps + channel, lanes);
        _Pragma("GCC unroll 32") for (int at = 0; at < span; at++) {
            vec pixel = load_lanes(pixels[at] + channel, lanes);
            UNROLLED for (int k = 0; k < size; k++)
                if (at >= k && (at - k) % stride == 0 && (at - k) / stride < RUN_PIXELS)
                    sums[(at - k) / stride] += pixel * weights[k];
        }
    }
}

/* With a `size` of 1, each tap counts as a line of its own, which serves any window. */
OPH_INLINE int filter_line(int size, int stride, const DepthwiseJob *job, int64_t index) {
    const Axis y = job->d->y, x = job->d->x;
    int64_t channels = job->d->channels, image = index / y.out, top = index % y.out * y.stride - y.pad;
    int64_t lines = y.kernel * x.kernel / size, span = (RUN_PIXELS - 1) * stride + size;
    Epilogue e = job->epilogue;
    for (int64_t first = 0; first < x.out; first += RUN_PIXELS) {
        const float *pixels[MOST_DEPTHWISE_TAPS * RUN_PIXELS], **next = pixels;
        for (int64_t i = 0, row = top; i < y.kernel; i++, row += y.dilate) {
            const float *line = job->in + (image * y.extent + row) * x.extent * channels;
            uint64_t extent = row >= 0 && row < y.extent ? x.extent : 0;
            for (int64_t j = 0; j < x.kernel; j += size)
                for (int64_t at = 0; at < span; at++) {
                    int64_t column = first * x.stride - x.pad + j * x.dilate;
                    column += size > 1 ? at : at * x.stride;
                    *next++ = (uint64_t)column < extent ? line + column * channels : job->zeros;
                }
        }
        int64_t targets[RUN_PIXELS], used = smaller(RUN_PIXELS, x.out - first), c = 0;
        for (int i = 0; i < RUN_PIXELS; i++) targets[i] = (index * x.out + first + i) * channels;
        vec sums[RUN_PIXELS];
        for (; c + WIDTH <= channels; c += WIDTH) {
            filter_vector(size, stride, lines, pixels, job->taps, channels, c, WIDTH, sums);
            finish(RUN_PIXELS, used, sums, &e, targets, c, WIDTH);
        }
        if (c < channels) {
            filter_vector(size, stride, lines, pixels, job->taps, channels, c, channels - c, sums);
            finish(RUN_PIXELS, used, sums, &e, targets, c, channels - c);
        }
    }
    return OPH_OK;
}

static int filter_3_by_1(void *job, int64_t index) { return filter_line(3, 1, job, index); }
static int filter_3_by_2(void *job, int64_t index) { return filter_line(3, 2, job, index); }
static int filter_5_by_1(void *job, int64_t index) { return filter_line(5, 1, job, index); }
static int filter_any(void *job, int64_t index) { return filter_line(1, 1, job, index); }

static oph_task filter_for(const Depthwise *d) {
    Axis x = d->x;
    if (x.dilate == 1 && x.kernel == 3 && x.stride <= 2)
        return x.stride == 1 ? filter_3_by_1 : filter_3_by_2;
    return x.dilate == 1 && x.kernel == 5 && x.stride == 1 ? filter_5_by_1 : filter_any;
}

typedef struct {
    const float *in, *centres;
    int64_t pixels, channels, pixels_per_task;
    Epilogue epilogue;
} AffineJob;

static int map_pixels(void *closure, int64_t index) {
    const AffineJob job = *(const AffineJob *)closure;
    int64_t first = index * job.pixels_per_task, stop = smaller(first + job.pixels_per_task, job.pixels);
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
