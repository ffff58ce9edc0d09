/* The forward pass of pooling, for pooling_body.h.
 *
 * A window is separable. For each line of the output, the input lines under it are first reduced
 * to one padded line, with vectors along the line; then that line is reduced along its length.
 * Vectors run on past the end of a line wherever the memory is there, so short lines need no
 * scalar tail. */

typedef OPH_VECTOR(REAL) Values;
typedef OPH_VECTOR(INDEX) Indices;

/* The indices count only in mode ARGMAX; the compiler drops them from the others. */
typedef struct {
    Values value;
    Indices index;
} Cells;

typedef struct {
    REAL *value;
    INDEX *index;
} Line;

typedef struct {
    const Geometry *geometry;
    const REAL *in, *in_end, *divisors;
    REAL *out;
    INDEX *argmax;
    int64_t lines, lines_per_task, padded, pitch, live_z, live_y, live_x;
} Forward;

OPH_INLINE Indices NAME(lane_numbers)(void) {
    Indices numbers = {0};
    for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

OPH_INLINE Cells NAME(nothing)(enum Mode mode) {
    return (Cells){(Values){0} + (REAL)(mode == SUM ? 0 : -INFINITY), (Indices){0} + NO_INDEX};
}

OPH_INLINE Cells NAME(choose)(Indices first, Cells a, Cells b) {
    Indices value = ((Indices)a.value & first) | ((Indices)b.value & ~first);
    return (Cells){(Values)value, (a.index & first) | (b.index & ~first)};
}

/* NaN is the greatest value, and the lower index wins a tie. */
OPH_INLINE Cells NAME(combine)(enum Mode mode, Cells a, Cells b) {
    if (mode == SUM) return (Cells){a.value + b.value, a.index};
#ifdef LARGER
    if (mode == MAX)
        return (Cells){(Values)((Indices)LARGER(KIND)(a.value, b.value) | (a.value != a.value)),
                       a.index};
#endif
    Indices first = (a.value > b.value) | (a.value != a.value);
    if (mode == ARGMAX) first |= (a.value == b.value) & (a.index < b.index);
    return NAME(choose)(first, a, b);
}

OPH_INLINE Cells NAME(get)(enum Mode mode, Line line, int64_t at) {
    Indices index = mode == ARGMAX ? *(Indices *)(line.index + at) : (Indices){0};
    return (Cells){*(Values *)(line.value + at), index};
}

OPH_INLINE void NAME(put)(enum Mode mode, Line line, int64_t at, Cells cells) {
    *(Values *)(line.value + at) = cells.value;
    if (mode == ARGMAX) *(Indices *)(line.index + at) = cells.index;
}

/* Every second cell of two vectors, from `parity` on. */
OPH_INLINE Cells NAME(alternate)(Cells low, Cells high, int parity) {
#ifdef __clang__
    Cells picked;
    for (int lane = 0, from = parity; lane < LANES; lane++, from += 2) {
        picked.value[lane] = (from < LANES ? low : high).value[from % LANES];
        picked.index[lane] = (from < LANES ? low : high).index[from % LANES];
    }
    return picked;
#else
    Indices order = NAME(lane_numbers)() * 2 + parity;
    return (Cells){__builtin_shuffle(low.value, high.value, order),
                   __builtin_shuffle(low.index, high.index, order)};
#endif
}

/* One vector of `count` input lines, `length` apart, reduced into `line`. */
OPH_INLINE void NAME(stack_at)(enum Mode mode, int count, int is_first, int is_tail, const REAL *in,
                               const REAL *end, int64_t length, INDEX origin, Line line,
                               int64_t at) {
    Cells total = is_first ? NAME(nothing)(mode) : NAME(get)(mode, line, at);
    for (int i = 0; i < count; i++) {
        const REAL *from = in + i * length + at;
        Cells cells = {{0}, NAME(lane_numbers)() + (INDEX)(origin + i * length + at)};
        if (!is_tail || end - from >= LANES) {
            cells.value = *(const Values *)from;
        } else {
            REAL last[LANES] = {0};
            memcpy(last, from, (end - from) * sizeof(REAL));
            cells.value = *(Values *)last;
        }
        total = is_first && i == 0 ? cells : NAME(combine)(mode, total, cells);
    }
    NAME(put)(mode, line, at, total);
}

OPH_INLINE void NAME(stack)(enum Mode mode, int count, int is_first, const REAL *in,
                            const REAL *end, int64_t length, INDEX origin, Line line) {
    int64_t at = 0;
    for (; at + LANES <= length; at += LANES)
        NAME(stack_at)(mode, count, is_first, 0, in, end, length, origin, line, at);
    if (at < length) NAME(stack_at)(mode, count, is_first, 1, in, end, length, origin, line, at);
}

/* The first pass: the input lines under output line (z, y) of a plane become one padded line. */
OPH_INLINE void NAME(reduce_lines)(enum Mode mode, const Forward *job, const Geometry *g,
                                   const REAL *in, int64_t z, int64_t y, Line line) {
    int64_t length = g->x.extent * g->inner;
    const REAL *end = job->in_end;
    Span zs = covered(&g->z, z), ys = covered(&g->y, y);
    int is_first = 1;
    for (int64_t depth = zs.begin; depth < zs.end; depth++) {
        for (int64_t row = ys.begin, count; row < ys.end; row += count, is_first = 0) {
            int64_t at = (depth * g->y.extent + row) * length;
            count = smaller(ys.end - row, 3);
            if (is_first && count == 3) NAME(stack)(mode, 3, 1, in + at, end, length, at, line);
            else if (is_first && count == 2)
                NAME(stack)(mode, 2, 1, in + at, end, length, at, line);
            else if (is_first) NAME(stack)(mode, 1, 1, in + at, end, length, at, line);
            else if (count == 3) NAME(stack)(mode, 3, 0, in + at, end, length, at, line);
            else NAME(stack)(mode, count = 1, 0, in + at, end, length, at, line);
        }
    }
}

/* The same for `count` lines of a flat plane whose windows all have `taps` rows inside the data,
 * and whose vectors may all run on. Most lines are such, and are too short to afford the general
 * case. */
OPH_INLINE void NAME(reduce_inner_lines)(enum Mode mode, int taps, const REAL *in, int64_t at,
                                         int64_t step, int64_t length, int64_t count, Line line,
                                         int64_t pitch) {
    for (; count > 0; count--, at += step, line.value += pitch, line.index += pitch)
        for (int64_t x = 0; x < length; x += LANES)
            NAME(stack_at)(mode, taps, 1, 0, in + at, NULL, length, at, line, x);
}

/* Lanes are channels, or windows one cell apart: taps are `step` apart. */
OPH_INLINE Cells NAME(shifted_taps)(enum Mode mode, Line line, int64_t at, int64_t taps,
                                    int64_t step) {
    Cells total = NAME(get)(mode, line, at);
    for (int64_t tap = 1; tap < taps; tap++)
        total = NAME(combine)(mode, total, NAME(get)(mode, line, at + tap * step));
    return total;
}

/* Lanes are windows two cells apart. */
OPH_INLINE Cells NAME(paired_taps)(enum Mode mode, Line line, int64_t at, int64_t taps) {
    Cells low = NAME(shifted_taps)(mode, line, at, (taps + 1) / 2, 2);
    Cells high = NAME(shifted_taps)(mode, line, at + LANES, (taps + 1) / 2, 2);
    Cells even = NAME(alternate)(low, high, 0);
    if (taps == 1) return even;
    if (taps % 2) {
        low = NAME(shifted_taps)(mode, line, at, taps / 2, 2);
        high = NAME(shifted_taps)(mode, line, at + LANES, taps / 2, 2);
    }
    return NAME(combine)(mode, even, NAME(alternate)(low, high, 1));
}

/* Lanes are `count` windows, any distance apart. */
OPH_INLINE Cells NAME(spread_taps)(enum Mode mode, Line line, int64_t at, int64_t taps,
                                   int64_t stride, int64_t count) {
    /* Each window is first reduced to one vector's width; then lane `w` of row `t` holds cell `t`
     * of window `w`, and the rows are combined. */
    REAL values[LANES * LANES] = {0};
    INDEX indices[LANES * LANES] = {0};
    int64_t rows = smaller(taps, LANES), whole = taps / LANES;
    Indices in_tail = NAME(lane_numbers)() < (INDEX)(taps % LANES);
    for (int64_t window = 0; window < count; window++, at += stride) {
        Cells tail = NAME(get)(mode, line, at + whole * LANES);
        Cells total = NAME(choose)(in_tail, tail, NAME(nothing)(mode));
        if (whole)
            total = NAME(combine)(mode, NAME(shifted_taps)(mode, line, at, whole, LANES), total);
        for (int row = 0; row < rows; row++) {
            values[row * LANES + window] = total.value[row];
            if (mode == ARGMAX) indices[row * LANES + window] = total.index[row];
        }
    }
    return NAME(shifted_taps)(mode, (Line){values, indices}, 0, rows, LANES);
}

/* Write a vector of results, but nothing at or past `end`, where another task's begin. */
OPH_INLINE void NAME(emit)(enum Mode mode, Line out, int64_t at, int64_t end, Cells cells,
                           Values divisor) {
    if (mode == SUM) cells.value /= divisor;
    if (at + LANES <= end) return NAME(put)(mode, out, at, cells);
    for (int lane = 0; lane < LANES && lane < end - at; lane++) {
        out.value[at + lane] = cells.value[lane];
        if (mode == ARGMAX) out.index[at + lane] = cells.index[lane];
    }
}

/* The second pass: `count` padded lines become the `live` first windows of the output lines from
 * `first` on. `scales` has a factor of each line's divisors. */
OPH_INLINE void NAME(reduce_along)(enum Mode mode, int64_t taps, int64_t stride, int64_t inner,
                                   Line line, int64_t pitch, int64_t count, int64_t live, Line out,
                                   int64_t first, int64_t length, const REAL *scales,
                                   const REAL *divisors) {
    const int64_t end = first + count * length;
    for (int64_t i = 0; i < count; i++, first += length, line.value += pitch, line.index += pitch) {
        const REAL scale = mode == SUM ? scales[i] : 1;
        for (int64_t x = 0; inner > 1 && x < live; x++) {
            Values divisor = (Values){0} + (mode == SUM ? scale * divisors[x] : 1);
            for (int64_t channel = 0; channel < inner; channel += LANES) {
                Cells cells =
                    NAME(shifted_taps)(mode, line, x * stride * inner + channel, taps, inner);
                NAME(emit)(mode, out, first + x * inner + channel, end, cells, divisor);
            }
        }
        for (int64_t x = 0; inner == 1 && x < live; x += LANES) {
            Cells cells = stride == 1   ? NAME(shifted_taps)(mode, line, x, taps, 1)
                          : stride == 2 ? NAME(paired_taps)(mode, line, 2 * x, taps)
                                        : NAME(spread_taps)(mode, line, x * stride, taps, stride,
                                                            smaller(LANES, live - x));
            Values divisor = {0};
            if (mode == SUM) divisor = scale * *(const Values *)(divisors + x);
            NAME(emit)(mode, out, first + x, end, cells, divisor);
        }
    }
}

/* The first pass over the lines from `first` on, each of which gets `scales`' factor too. */
OPH_INLINE void NAME(reduce_block)(enum Mode mode, const Forward *job, const Geometry *g,
                                   int64_t first, int64_t count, Line padded, REAL *scales) {
    const int64_t length = g->x.extent * g->inner, margin = g->x.pad * g->inner, pitch = job->pitch;
    const int64_t plane_size = g->z.extent * g->y.extent * length, taps = g->y.kernel;
    const int64_t step = g->y.stride * length;
    const int is_flat =
        g->z.extent == 1 && g->z.pad == 0 && g->z.out == 1 && (taps == 2 || taps == 3);
    const int64_t inner_end = is_flat && taps <= g->y.extent + g->y.pad
                                  ? (g->y.extent + g->y.pad - taps) / g->y.stride + 1
                                  : 0;
    int64_t y = first % g->y.out, z = first / g->y.out % g->z.out;
    const REAL *in = job->in + first / g->y.out / g->z.out * plane_size;
    for (int64_t i = 0, run; i < count; i += run) {
        Line line = {padded.value + i * pitch + margin, padded.index + i * pitch + margin};
        int64_t at = y * step - g->y.pad * length;
        run = smaller(count - i, smaller(inner_end, g->y.out) - y);
        if (run > 0 && job->in_end - in < at + (run - 1) * step + taps * length + LANES) run--;
        if (at < 0 || run < 1 || length < LANES)
            run = 1, NAME(reduce_lines)(mode, job, g, in, z, y, line);
        else if (taps == 2)
            NAME(reduce_inner_lines)(mode, 2, in, at, step, length, run, line, pitch);
        else NAME(reduce_inner_lines)(mode, 3, in, at, step, length, run, line, pitch);
        for (int64_t k = 0; mode == SUM && k < run; k++)
            scales[i + k] = job->divisors[z] * job->divisors[g->z.out + y + k];
        if ((y += run) == g->y.out && (y = 0, ++z == g->z.out)) z = 0, in += plane_size;
    }
    /* The padding comes last, as vectors have run into it; so that on the left ends exactly. */
    for (int64_t x = 0; x < margin; x++) {
        for (int64_t i = 0; i < count; i++) {
            padded.value[i * pitch + x] = NAME(nothing)(mode).value[0];
            if (mode == ARGMAX) padded.index[i * pitch + x] = NO_INDEX;
        }
    }
    for (int64_t x = margin + length; x < job->padded; x += LANES)
        for (int64_t i = 0; i < count; i++)
            NAME(put)(mode, padded, i * pitch + x, NAME(nothing)(mode));
}

/* Zero the results of the windows that lie wholly outside the data. */
static void NAME(clear_outside)(const Forward *job, int64_t first, int64_t count) {
    const Geometry *g = job->geometry;
    int64_t length = g->x.out * g->inner;
    for (int64_t line = first; line < first + count; line++) {
        int is_inside = line % g->y.out < job->live_y && line / g->y.out % g->z.out < job->live_z;
        for (int64_t at = line * length + is_inside * job->live_x * g->inner;
             at < (line + 1) * length; at++) {
            job->out[at] = 0;
            if (job->argmax) job->argmax[at] = NO_INDEX;
        }
    }
}

OPH_INLINE int NAME(forward_task)(enum Mode mode, const Forward *shared, int64_t task) {
    const Forward job = *shared; /* local copies, which the stores below cannot alias */
    const Geometry g = *job.geometry;
    int64_t first = task * job.lines_per_task;
    int64_t count = smaller(job.lines_per_task, job.lines - first);
    int64_t cells = count * job.pitch, length = g.x.out * g.inner;
    _Alignas(64) char near[2 * BLOCK_BYTES];
    REAL scales[BLOCK_BYTES / OPH_VECTOR_BYTES];
    int is_far = cells * sizeof(REAL) > BLOCK_BYTES;
    REAL *buffer = is_far ? malloc((mode == ARGMAX ? 2 : 1) * cells * sizeof(REAL)) : (REAL *)near;
    if (!buffer) return OPH_NO_MEMORY;
    Line lines = {buffer, (INDEX *)buffer + cells}, out = {job.out, job.argmax};

    /* All lines go through one pass and then the other, as an unaligned load stalls on fresh
     * stores. */
    NAME(reduce_block)(mode, &job, &g, first, count, lines, scales);
    const REAL *divisors = mode == SUM ? job.divisors + g.z.out + g.y.out : NULL;
#define ALONG(taps, stride, inner)                                                          \
    NAME(reduce_along)(mode, taps, stride, inner, lines, job.pitch, count, job.live_x, out, \
                       first * length, length, scales, divisors)
    if (g.inner == 1 && g.x.kernel == 2 && g.x.stride == 2) ALONG(2, 2, 1);
    else if (g.inner == 1 && g.x.kernel == 3 && g.x.stride == 2) ALONG(3, 2, 1);
    else if (g.inner == 1 && g.x.kernel == 3 && g.x.stride == 1) ALONG(3, 1, 1);
    else ALONG(g.x.kernel, g.x.stride, g.inner);
#undef ALONG
    if (job.live_z < g.z.out || job.live_y < g.y.out || job.live_x < g.x.out)
        NAME(clear_outside)(shared, first, count);
    if (is_far) free(buffer);
    return OPH_OK;
}

static int NAME(sum_task)(void *job, int64_t task) { return NAME(forward_task)(SUM, job, task); }
static int NAME(max_task)(void *job, int64_t task) { return NAME(forward_task)(MAX, job, task); }
static int NAME(argmax_task)(void *job, int64_t task) {
    return NAME(forward_task)(ARGMAX, job, task);
}

static int NAME(forward)(const Geometry *g, enum Mode mode, const REAL *in, REAL *out,
                         INDEX *argmax, const REAL *divisors) {
    int64_t size = g->planes * g->z.extent * g->y.extent * g->x.extent * g->inner;
    int64_t reach = (live_windows(&g->x) - 1) * g->x.stride + g->x.kernel;
    int64_t padded = larger(reach, g->x.pad + g->x.extent) * g->inner;
    int64_t pitch = (padded / LANES + 3) * LANES; /* room for the vectors that run past the end */
    int64_t lines = g->planes * g->z.out * g->y.out;
    int64_t per_task = larger(1, BLOCK_BYTES / (pitch * sizeof(REAL)));
    Forward job = {g, in, in + size, divisors, out, argmax, lines, per_task, padded, pitch,
                   live_windows(&g->z), live_windows(&g->y), live_windows(&g->x)};
    oph_task task = mode == SUM ? NAME(sum_task) : mode == MAX ? NAME(max_task) : NAME(argmax_task);
    return size ? oph_parallel_for(task, &job, (lines + per_task - 1) / per_task, size) : OPH_OK;
}
