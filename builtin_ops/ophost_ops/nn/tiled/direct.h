/* Convolution as a product whose left matrix is never made: its rows are read from the padded
 * images where they are. */

/* Images are (count, z, y, x, channels). Each goes to `before` on each axis of a larger one. */
typedef struct {
    int64_t count, channels, extents[3], before[3], padded[3];
} Padding;

typedef struct {
    const Padding *p;
    const float *from;
    float *to;
    int64_t lines, lines_per_task;
} PaddingJob;

static int pad_lines(void *closure, int64_t index) {
    const PaddingJob *job = closure;
    const Padding *p = job->p;
    int64_t size = p->padded[2] * p->channels, used = p->extents[2] * p->channels;
    int64_t left = p->before[2] * p->channels, first = index * job->lines_per_task;
    for (int64_t line = first; line < smaller(first + job->lines_per_task, job->lines); line++) {
        int64_t plane = line / p->padded[1], y = line % p->padded[1] - p->before[1];
        int64_t image = plane / p->padded[0], z = plane % p->padded[0] - p->before[0];
        float *to = job->to + line * size;
        if (y < 0 || y >= p->extents[1] || z < 0 || z >= p->extents[0]) {
            memset(to, 0, size * sizeof(float));
            continue;
        }
        const float *from = job->from + ((image * p->extents[0] + z) * p->extents[1] + y) * used;
        memset(to, 0, left * sizeof(float));
        memcpy(to + left, from, used * sizeof(float));
        memset(to + left + used, 0, (size - left - used) * sizeof(float));
    }
    return OPH_OK;
}

static int run_padding(const Padding *p, const float *in, float *out) {
    int64_t lines = p->count * p->padded[0] * p->padded[1], size = p->padded[2] * p->channels;
    PaddingJob job = {p, in, out, lines, ceil_div(4096, size)};
    return oph_parallel_for(pad_lines, &job, ceil_div(lines, job.lines_per_task), lines * size);
}

/* A grid of output pixels, (image, z, y, x), and the taps that all of them read. */
typedef struct {
    Layer layer;
    int64_t extents[4], in_steps[4], out_steps[4], out_start;
    int64_t first_tap, segment_count, length, segments[];
} Sweep;

OPH_INLINE int64_t pixel_count(const Sweep *s) {
    return s->extents[0] * s->extents[1] * s->extents[2] * s->extents[3];
}

/* The offsets in the input and the output of `count` pixels. */
static void locate(const Sweep *s, int64_t first, int64_t count, int64_t *sources,
                   int64_t *targets) {
    for (int64_t done = 0; done < count;) {
        int64_t rest = first + done, source = 0, target = s->out_start;
        int64_t run = smaller(count - done, s->extents[3] - rest % s->extents[3]);
        for (int axis = 3; axis >= 0; rest /= s->extents[axis--]) {
            source += rest % s->extents[axis] * s->in_steps[axis];
            target += rest % s->extents[axis] * s->out_steps[axis];
        }
        for (int64_t i = 0; i < run; i++, done++) {
            sources[done] = source + i * s->in_steps[3];
            targets[done] = target + i * s->out_steps[3];
        }
    }
}

enum { BLOCK_PIXELS = 108, MOST_PIXELS = 384, TASK_PRODUCTS = 1 << 19 };

typedef struct {
    const Sweep *sweep;
    const float *in, *packed;
    Epilogue epilogue;
    int64_t blocks, block_pixels, shares, panels_per_share;
    bool may_skip;    /* the layer suits zeros.h */
    bool keeps_panel; /* consecutive tasks have the same weights, rather than the same pixels */
} SweepJob;

static int sweep_block(void *closure, int64_t index) {
    const SweepJob *job = closure;
    const Sweep *s = job->sweep;
    const Layer *l = &s->layer;
    int64_t block = job->keeps_panel ? index % job->blocks : index / job->shares;
    int64_t share = job->keeps_panel ? index / job->blocks : index % job->shares;
    int64_t first = block * job->block_pixels;
    int64_t count = smaller(job->block_pixels, pixel_count(s) - first);
    int64_t sources[MOST_PIXELS], targets[MOST_PIXELS];
    locate(s, first, count, sources, targets);

    Strip strip = {.in = job->in, .sources = sources, .targets = targets, .segments = s->segments,
                   .segment_count = s->segment_count, .length = s->length,
                   .epilogue = &job->epilogue};
    int64_t panels = l->groups * panel_count(l), panel = share * job->panels_per_share;
    uint64_t masks[MOST_MASKS];
    bool skips = job->may_skip && mark_nonzero(&strip, count, masks);
    for (int64_t stop = smaller(panels, panel + job->panels_per_share); panel < stop; panel++) {
        Panel p = panel_at(l, panel);
        strip.in = job->in + p.group * l->channels;
        strip.panel = job->packed + p.offset + s->first_tap * l->channels * p.width;
        strip.columns = p.columns, strip.channel = p.group * l->filters + p.first;
        if (skips && p.first + WIDE_PANELS * PANEL_WIDTH <= l->filters) {
            multiply_nonzero(&strip, count, masks, l->taps * l->channels * PANEL_WIDTH);
            panel += WIDE_PANELS - 1;
            continue;
        }
        strip.ahead = strip.ahead_end = strip.panel;
        if (panel + 1 < panels) {
            strip.ahead += l->taps * l->channels * p.width;
            strip.ahead_end = strip.ahead + s->segment_count * s->length * p.width;
        }
        multiply_strip(&strip, count);
    }
    return OPH_OK;
}

static int run_sweep(const Sweep *s, const float *in, const float *packed, Epilogue epilogue) {
    const Layer *l = &s->layer;
    int64_t pixels = pixel_count(s), depth = larger(s->segment_count * s->length, 1);
    int64_t panels = l->groups * panel_count(l);
    if (pixels == 0) return OPH_OK;
    SweepJob job = {s, in, packed, epilogue, .keeps_panel = l->filters * l->taps > 4 * pixels};
    job.may_skip = SKIPS_ZEROS && l->groups == 1 && l->filters >= WIDE_PANELS * PANEL_WIDTH &&
                   s->segment_count && s->length % MASK_BITS == 0 && pixels >= 16 &&
                   packed[packed_size(l)] == 0;
    int64_t most = job.keeps_panel && !job.may_skip ? MOST_PIXELS : BLOCK_PIXELS;
    job.block_pixels =
        ceil_div(ceil_div(pixels, ceil_div(pixels, most)), MATMUL_ROWS) * MATMUL_ROWS;
    job.blocks = ceil_div(pixels, job.block_pixels);
    int64_t wanted = ceil_div(TASK_PRODUCTS, job.block_pixels * depth * PANEL_WIDTH);
    job.panels_per_share = smaller(wanted, ceil_div(panels * job.blocks, 8));
    if (job.may_skip) { /* marking is repaid by several passes */
        int64_t passes = smaller(4, ceil_div(panels * job.blocks, 4 * WIDE_PANELS));
        passes = larger(passes, ceil_div(job.panels_per_share, WIDE_PANELS));
        job.panels_per_share = passes * WIDE_PANELS;
    }
    job.shares = ceil_div(panels, job.panels_per_share);
    int64_t work = pixels * depth * panels * PANEL_WIDTH / 8;
    return oph_parallel_for(sweep_block, &job, job.blocks * job.shares, work);
}

/* The weights' gradient. A task has some channels and filters and a part of the pixels. It copies
 * what a run of pixels read of its channels, and multiplies that by their gradients. */
typedef struct {
    int64_t parts, channel_block, filter_block, run;
} Split;

typedef struct {
    const Sweep *sweep;
    const Split *split;
    const float *in, *in_end, *grad;
    float *parts;
    Rooms rooms;
} CorrelationJob;

OPH_INLINE void copy_pieces(float *to, int64_t pitch, const float *in, const int64_t *sources,
                            int64_t count, int64_t size, const float *in_end) {
    for (int64_t pixel = 0; pixel < count; pixel++, to += pitch) {
        const float *from = in + sources[pixel];
        if (in_end - from < size + WIDTH) {
            memcpy(to, from, size * sizeof(float));
            continue;
        }
        for (int64_t j = 0; j < size; j += WIDTH) {
            store(to + j, load(from + j));
            __asm__ volatile(""); /* or it becomes a call of memcpy */
        }
    }
}

static int correlate_block(void *closure, int64_t index) {
    CorrelationJob *job = closure;
    const Sweep *s = job->sweep;
    const Layer *l = &s->layer;
    const Split *split = job->split;
    int64_t filter_blocks = ceil_div(l->filters, split->filter_block);
    int64_t channel_blocks = ceil_div(l->channels, split->channel_block);
    int64_t filter = index % filter_blocks * split->filter_block;
    int64_t channel = (index /= filter_blocks) % channel_blocks * split->channel_block;
    int64_t group = (index /= channel_blocks) % l->groups, part = index / l->groups;
    int64_t filters = smaller(split->filter_block, l->filters - filter);
    int64_t channels = smaller(split->channel_block, l->channels - channel);

    /* With all the channels, a segment is copied whole. Otherwise it is a piece for each tap. */
    int64_t rows = l->taps * channels, pitch = rows + WIDTH, all_filters = l->groups * l->filters;
    int64_t pieces = channels == l->channels ? 1 : s->length / l->channels;
    int64_t piece = channels == l->channels ? s->length : channels;
    Room *room = enter_room(&job->rooms);
    float *sums = room->memory, *windows = sums + rows * split->filter_block;
    const float *in = job->in + group * l->channels + channel;
    int64_t pixels = pixel_count(s), begin = pixels * part / split->parts;
    int64_t end = pixels * (part + 1) / split->parts, sources[MOST_PIXELS], targets[MOST_PIXELS];
    for (int64_t first = begin; first < end; first += split->run) {
        int64_t count = smaller(split->run, end - first);
        locate(s, first, count, sources, targets);
        /* Whole vectors are copied, so each piece overruns the next, which comes after it. */
        for (int64_t segment = 0, column = 0; segment < s->segment_count; segment++)
            for (int64_t i = 0; i < pieces; i++, column += piece)
                copy_pieces(windows + column, pitch, in + s->segments[segment] + i * l->channels,
                            sources, count, piece, job->in_end);
        const float *grad = job->grad + first * all_filters + group * l->filters + filter;
        matmul_f32(rows, filters, count, (matrix_f32){windows, 1, pitch},
                   (matrix_f32){grad, all_filters, 1}, sums, split->filter_block, first > begin);
    }

    int64_t depth = l->channels * l->taps;
    float *to = job->parts + (part * all_filters + group * l->filters + filter) * depth;
    for (int64_t j = 0; j < filters; j += PANEL_WIDTH) {
        int64_t columns = smaller(PANEL_WIDTH, filters - j);
        for (int64_t tap = 0; tap < l->taps; tap++)
            for (int64_t c = 0; c < channels; c++)
                for (int64_t i = 0; i < columns; i += WIDTH)
                    store(windows + (c * l->taps + tap) * PANEL_WIDTH + i,
                          load(sums + (tap * channels + c) * split->filter_block + j + i));
        store_turned(windows, rows, columns, to + j * depth + channel * l->taps, depth, false);
    }
    leave_room(room);
    return OPH_OK;
}
