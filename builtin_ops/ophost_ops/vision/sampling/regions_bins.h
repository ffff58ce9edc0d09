/* The arithmetic of regions.c on a tile of bins.
 *
 * Included with PACKED as 1, where a unit is a vector of a packed pixel's channels, and as 0, where
 * it is one channel of the map as it came. Both add in the same order, so they agree. */

#if PACKED
#define NAMED(name) TYPED(name##_packed)
#define unit TYPED(Vector)
#define unit_bits TYPED(Bits)
#define ADD ADD_VECTORS
#define UNIT_CHANNELS LANES
#define UNIT_STEP LANES
#define ROW(y) view.row_offsets[y]
#define COLUMN(x) ((x) * view.pitch)
#define CHOOSE(type, mask, yes, no) \
    ((type)(((mask) & (unit_bits)(yes)) | (~(mask) & (unit_bits)(no))))
#else
#define NAMED(name) TYPED(name##_planar)
#define unit real
#define unit_bits real_bits
#define ADD ADD_SCALARS
#define UNIT_CHANNELS 1
#define UNIT_STEP view.plane_step
#define ROW(y) ((y) * view.width)
#define COLUMN(x) (x)
#define CHOOSE(type, mask, yes, no) ((mask) ? (yes) : (no))
#endif

#define EACH_UNIT _Pragma("GCC unroll 4") for (int k = 0; k < units; k++)
#define AT(start) (*(unit *)((start) + k * UNIT_STEP))
#define OF_BIN (*(unit *)(bin + k * UNIT_CHANNELS))

OPH_INLINE void NAMED(sum_rows)(View view, Run y, Run x, real *bin, int units, int32_t rows) {
    unit total[UNITS] = {0};
    for (int32_t column = 0; column < x.count; column++) {
        unit down[UNITS] = {0};
        for (int32_t row = 0; row < rows; row++) {
            const real *pixel = view.map + (ROW(y.pixels[row]) + COLUMN(x.pixels[column]));
            EACH_UNIT ADD(down[k], y.weights[row], AT(pixel));
        }
        EACH_UNIT ADD(total[k], x.weights[column], down[k]);
    }
    EACH_UNIT OF_BIN = total[k];
}

/* The usual counts of rows are spelt out, so that their offsets and weights stay in registers. */
OPH_INLINE void NAMED(sum)(View view, Run y, Run x, real *bin, int units) {
    if (y.count == 2) NAMED(sum_rows)(view, y, x, bin, units, 2);
    else if (y.count == 3) NAMED(sum_rows)(view, y, x, bin, units, 3);
    else if (y.count == 4) NAMED(sum_rows)(view, y, x, bin, units, 4);
    else NAMED(sum_rows)(view, y, x, bin, units, y.count);
}

OPH_INLINE void NAMED(sum_gradient)(View view, Run y, Run x, real *bin, int units) {
    for (int32_t row = 0; row < y.count; row++) {
        int64_t offset = ROW(y.pixels[row]);
        unit share[UNITS];
        EACH_UNIT share[k] = y.weights[row] * OF_BIN;
        for (int32_t column = 0; column < x.count; column++) {
            real *pixel = view.map + (offset + COLUMN(x.pixels[column]));
            real weight = x.weights[column];
            EACH_UNIT ADD(AT(pixel), weight, share[k]);
        }
    }
}

/* The first of the largest pixels, and its place in the plane. NaN never wins. */
OPH_INLINE void NAMED(find_largest)(View view, Run y, Run x, unit *best, unit_bits *place,
                                    int units) {
    unit_bits zero = {0};
    EACH_UNIT best[k] = (unit){0} - (real)INFINITY;
    EACH_UNIT place[k] = zero + (real_bits)(y.pixels[0] * view.width + x.pixels[0]);
    for (int32_t row = 0; row < y.count; row++)
        for (int32_t column = 0; column < x.count; column++) {
            const real *pixel = view.map + (ROW(y.pixels[row]) + COLUMN(x.pixels[column]));
            unit_bits here = zero + (real_bits)(y.pixels[row] * view.width + x.pixels[column]);
            EACH_UNIT {
                unit value = AT(pixel);
                unit_bits wins = value > best[k];
                best[k] = CHOOSE(unit, wins, value, best[k]);
                place[k] = CHOOSE(unit_bits, wins, here, place[k]);
            }
        }
}

OPH_INLINE void NAMED(max)(View view, Run y, Run x, real *bin, int units) {
    unit best[UNITS] = {0};
    unit_bits place[UNITS];
    if (y.count && x.count) NAMED(find_largest)(view, y, x, best, place, units);
    EACH_UNIT OF_BIN = best[k];
}

OPH_INLINE void NAMED(max_gradient)(View view, Run y, Run x, real *bin, int units) {
    if (!y.count || !x.count) return;
    unit best[UNITS];
    unit_bits place[UNITS];
    real_bits places[UNITS * UNIT_CHANNELS];
    NAMED(find_largest)(view, y, x, best, place, units);
    EACH_UNIT *(unit_bits *)(places + k * UNIT_CHANNELS) = place[k];
    for (int64_t c = 0; c < smaller(view.channels, units * UNIT_CHANNELS); c++)
        view.gradient[c * view.plane_step + places[c]] += bin[c];
}

OPH_INLINE void NAMED(each_bin)(const Task *task, View view, Tile tile, int operation, int units) {
    const Job *job = task->job;
    int64_t origin = tile.region * job->slots;
    const int32_t *pixels = job->pixels + origin;
    const real *y_weights = (const real *)job->y_weights + origin;
    const real *x_weights = (const real *)job->x_weights + origin;
    Runs y_runs = task->y, x_runs = task->x;
    real *bin = tile.values;
    for (int64_t i = tile.bins.top; i < tile.bins.bottom; i++)
        for (int64_t j = tile.bins.left; j < tile.bins.right; j++, bin += view.pitch) {
            int64_t y_at = run_at(y_runs, i, j), x_at = run_at(x_runs, i, j);
            Run y = {pixels[y_at], pixels + y_at + 1, y_weights + y_at + 1};
            Run x = {pixels[x_at], pixels + x_at + 1, x_weights + x_at + 1};
            if (PACKED) {
                for (int line = 0; line < BLOCK_BYTES; line += LINE_BYTES)
                    __builtin_prefetch((const void *)(tile.ahead + line));
                tile.ahead += BLOCK_BYTES;
            }
            if (operation == SUM) NAMED(sum)(view, y, x, bin, units);
            if (operation == SUM_GRADIENT) NAMED(sum_gradient)(view, y, x, bin, units);
            if (operation == MAX) NAMED(max)(view, y, x, bin, units);
            if (operation == MAX_GRADIENT) NAMED(max_gradient)(view, y, x, bin, units);
        }
}

/* This and the next turn a variable into a constant, for which the loops are then compiled. */
OPH_INLINE void NAMED(each_unit)(const Task *task, View view, Tile tile, int operation) {
    for (;;) {
        int64_t units = ceil_div(view.channels, UNIT_CHANNELS);
        if (units == 1) NAMED(each_bin)(task, view, tile, operation, 1);
        else if (units == 2) NAMED(each_bin)(task, view, tile, operation, 2);
        else if (units == 3) NAMED(each_bin)(task, view, tile, operation, 3);
        else NAMED(each_bin)(task, view, tile, operation, UNITS);
        if (units <= UNITS) return;
        view.channels -= UNITS * UNIT_CHANNELS;
        view.map += UNITS * UNIT_STEP;
        if (operation == MAX_GRADIENT) view.gradient += UNITS * UNIT_CHANNELS * view.plane_step;
        tile.values += UNITS * UNIT_CHANNELS;
    }
}

static void NAMED(run_tile)(const Task *task, const View *view, const Tile *tile) {
    int64_t operation = task->job->operation;
    if (operation == SUM) NAMED(each_unit)(task, *view, *tile, SUM);
    if (operation == SUM_GRADIENT) NAMED(each_unit)(task, *view, *tile, SUM_GRADIENT);
    if (operation == MAX) NAMED(each_unit)(task, *view, *tile, MAX);
    if (operation == MAX_GRADIENT) NAMED(each_unit)(task, *view, *tile, MAX_GRADIENT);
}

#undef PACKED
#undef NAMED
#undef unit
#undef unit_bits
#undef ADD
#undef UNIT_CHANNELS
#undef UNIT_STEP
#undef ROW
#undef COLUMN
#undef CHOOSE
#undef EACH_UNIT
#undef AT
#undef OF_BIN
