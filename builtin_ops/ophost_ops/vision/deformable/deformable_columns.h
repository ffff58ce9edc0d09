/* Between pixels and columns. deformable.c includes this once per type.
 *
 * Pixels are read and written with vectors across channels. Columns have a row for each channel
 * and tap, with vectors across positions, so that the product takes the weights as they are,
 * writes the output in place, and fills its vectors however few filters a group has. Squares of
 * LANES channels and LANES positions are transposed between the two. */

typedef REAL TYPED(short_vector) __attribute__((vector_size(16), aligned(REAL_BYTES), may_alias));
#define SHORT_VECTOR TYPED(short_vector)
#define SHORT_LANES (16 / REAL_BYTES)

/* The channels of a run, at each of LANES positions: (vector of channels, position). */
typedef VECTOR TYPED(Squares)[WIDEST_CHUNK / LANES][LANES];

/* One tap's samples of `channels` channels of a block, at `points` <= LANES positions. */
OPH_INLINE void TYPED(sample_points)(const REAL *plane, int64_t block, int64_t channels,
                                     const int32_t *pixels, const REAL *shares, int64_t points,
                                     REAL *columns, int64_t channel_step) {
    /* An absent pixel reads these, as a real one times 0 might be NaN. */
    static const REAL zeros[WIDEST_CHUNK];
    TYPED(Squares) squares;
    int64_t vectors = ceil_div(channels, LANES), p = 0;
    for (; p < points; p++, pixels += 4, shares += 4) {
        const VECTOR *from[4];
        UNROLLED for (int i = 0; i < 4; i++)
            from[i] = (const VECTOR *)(pixels[i] < 0 ? zeros : plane + pixels[i] * block);
        REAL s0 = shares[0], s1 = shares[1], s2 = shares[2], s3 = shares[3];
        /* The last vector may overhang into another pixel. Those lanes are dropped below. */
        for (int64_t v = 0; v < vectors; v++)
            squares[v][p] = s0 * from[0][v] + s1 * from[1][v] + s2 * from[2][v] + s3 * from[3][v];
    }
    for (; p < LANES; p++)
        for (int64_t v = 0; v < vectors; v++) squares[v][p] = (VECTOR){0};

    for (int64_t v = 0; v < vectors; v++) {
        VECTOR square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = squares[v][i];
        TYPED(vector_transpose)(square);
        UNROLLED for (int i = 0; i < LANES; i++, columns += channel_step)
            if (v * LANES + i < channels) *(VECTOR *)columns = square[i];
    }
}

/* Fill `columns`, (channel and tap, `width`), for a chunk at some of the band's positions. */
static void TYPED(sample)(const Job *job, int64_t image, Range chunk, Range positions,
                          REAL *columns, int64_t width) {
    const Sizes s = job->s;
    int64_t per_group = s.channels / s.deformable_groups;
    for (int64_t group = chunk.begin / per_group; group * per_group < chunk.end; group++) {
        Range run = overlap(chunk, group, per_group);
        const REAL *plane = (const REAL *)job->planes + plane_start(&s, image, run.begin);
        int64_t first = point_start(job, image, group, s.deformable_groups, positions.begin);
        for (int64_t tap = 0; tap < s.taps; tap++) {
            for (int64_t p = 0; p < length(positions); p += LANES) {
                int64_t point = first + 4 * (tap * job->count + p);
#define SAMPLE(channels)                                                                     \
    TYPED(sample_points)(plane, s.block, channels, job->pixels + point,                      \
                         (const REAL *)job->shares + point,                                  \
                         smaller(LANES, length(positions) - p),                              \
                         columns + ((run.begin - chunk.begin) * s.taps + tap) * width + p,   \
                         s.taps * width)
                /* The usual run gets code without loops over its channels. */
                if (length(run) == 32) SAMPLE(32);
                else SAMPLE(length(run));
#undef SAMPLE
            }
        }
    }
}

/* The next two touch exactly `count` elements: their neighbours may be NaN, or another task's. */
OPH_INLINE REAL TYPED(dot)(const REAL *a, const REAL *b, int64_t count) {
    REAL sum = 0;
    int64_t i = 0;
    if (count >= LANES) {
        VECTOR sums = {0};
        for (; i + LANES <= count; i += LANES)
            sums += *(const VECTOR *)(a + i) * *(const VECTOR *)(b + i);
        sum = TYPED(vector_sum)(sums);
    }
    if (LANES > SHORT_LANES && i + SHORT_LANES <= count) {
        SHORT_VECTOR sums = {0};
        for (; i + SHORT_LANES <= count; i += SHORT_LANES)
            sums += *(const SHORT_VECTOR *)(a + i) * *(const SHORT_VECTOR *)(b + i);
        UNROLLED for (int lane = 0; lane < SHORT_LANES; lane++) sum += sums[lane];
    }
    UNROLLED for (int left = 1; left < SHORT_LANES; left++, i++)
        if (i < count) sum += a[i] * b[i];
    return sum;
}

OPH_INLINE void TYPED(add_scaled)(REAL *to, REAL factor, const REAL *from, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        *(VECTOR *)(to + i) += factor * *(const VECTOR *)(from + i);
    for (; LANES > SHORT_LANES && i + SHORT_LANES <= count; i += SHORT_LANES)
        *(SHORT_VECTOR *)(to + i) += factor * *(const SHORT_VECTOR *)(from + i);
    UNROLLED for (int left = 1; left < SHORT_LANES; left++, i++)
        if (i < count) to[i] += factor * from[i];
}

/* The gradient of `sample_points`: added to `d_plane` and written to `dots`, unless null. */
OPH_INLINE void TYPED(spread_points)(const REAL *plane, int64_t block, int64_t channels,
                                     const int32_t *pixels, const REAL *shares, int64_t points,
                                     const REAL *d_columns, int64_t channel_step, REAL *d_plane,
                                     REAL *dots) {
    _Alignas(64) REAL d_samples[LANES * WIDEST_CHUNK];
    int64_t step = ceil_div(channels, LANES) * LANES;
    for (int64_t c = 0; c < channels; c += LANES) {
        VECTOR square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++)
            square[i] = *(const VECTOR *)(d_columns + smaller(c + i, channels - 1) * channel_step);
        TYPED(vector_transpose)(square);
        UNROLLED for (int i = 0; i < LANES; i++) *(VECTOR *)(d_samples + i * step + c) = square[i];
    }
    for (int64_t i = 0; i < 4 * points; i++) {
        const REAL *d_sample = d_samples + i / 4 * step;
        int64_t at = pixels[i] * block;
        if (dots) dots[i] = at < 0 ? 0 : TYPED(dot)(d_sample, plane + at, channels);
        if (d_plane && at >= 0) TYPED(add_scaled)(d_plane + at, shares[i], d_sample, channels);
    }
}

/* The gradient of `sample`, from `d_columns`: (channel and tap, PANEL). */
static void TYPED(spread)(const Job *job, int64_t image, Range chunk, Range positions,
                          const REAL *d_columns, REAL *d_planes) {
    const Sizes s = job->s;
    int64_t per_group = s.channels / s.deformable_groups;
    int64_t slots = job->chunks + s.deformable_groups - 1;
    for (int64_t group = chunk.begin / per_group; group * per_group < chunk.end; group++) {
        Range run = overlap(chunk, group, per_group);
        int64_t at = plane_start(&s, image, run.begin), slot = chunk.begin / s.chunk + group;
        int64_t first = point_start(job, image, group, s.deformable_groups, positions.begin);
        int64_t first_dot = point_start(job, image, slot, slots, positions.begin);
        for (int64_t tap = 0; tap < s.taps; tap++) {
            for (int64_t p = 0; p < length(positions); p += LANES) {
                int64_t point = 4 * (tap * job->count + p);
#define SPREAD(channels)                                                                       \
    TYPED(spread_points)((const REAL *)job->planes + at, s.block, channels,                    \
                         job->pixels + first + point, (const REAL *)job->shares + first + point, \
                         smaller(LANES, length(positions) - p),                                \
                         d_columns + ((run.begin - chunk.begin) * s.taps + tap) * PANEL + p,   \
                         s.taps * PANEL, d_planes ? d_planes + at : NULL,                      \
                         job->dots ? (REAL *)job->dots + first_dot + point : NULL)
                if (length(run) == 32) SPREAD(32);
                else SPREAD(length(run));
#undef SPREAD
            }
        }
    }
}
