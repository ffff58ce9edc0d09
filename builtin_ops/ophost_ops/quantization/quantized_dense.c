/* out[i][j] = bias[j] + the sum over k of data[i][k] * weights[j][k], exactly: for weights
 * that are used only once, and so would not repay their packing for layer.c.
 *
 * Vectors run along k, as both operands lie, so nothing is transposed and one row of data fills
 * them as well as many do. The caller makes sure that no result overflows, and that depth > 0. */
#include "int8_tile.h"

enum {
    CHUNK_WORDS = 512, /* of each row at a time, so that a panel of weights stays in L1 */
    CHUNK = CHUNK_WORDS * DEPTH,
    PANEL_PITCH = CHUNK_WORDS + LINE_WORDS,
    TASK_UNITS = 4 * TILE_ROWS,
    TASK_ROWS = 96, /* a chunk of each stays in L2 */
};

typedef struct {
    const uint8_t *data;
    const int8_t *weights;
    const int32_t *bias;
    uint32_t *packed, *out;
    int64_t rows, units, depth, pitch;
    bool is_signed;
} Job;

typedef uint32_t quad __attribute__((vector_size(16)));

OPH_INLINE quad fold(words sums) {
    union {
        words whole;
        quad parts[LANES / 4];
    } split = {sums};
    quad total = split.parts[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) total += split.parts[i];
    return total;
}

OPH_INLINE quad add_pairs(quad a, quad b) {
    return (quad){a[0], a[2], b[0], b[2]} + (quad){a[1], a[3], b[1], b[3]};
}

/* totals[i * TILE_ROWS + j] = row i of the data times row j of the panel. */
OPH_INLINE void multiply_rows(int rows, Reading reading, const void *panel, int64_t panel_pitch,
                              const uint32_t *data, int64_t data_pitch, int64_t steps,
                              uint32_t totals[TILE_VECTORS * TILE_ROWS]) {
    Tile sums;
    multiply_tile(TILE_ROWS, rows, reading, panel, panel_pitch, data, data_pitch, NULL, steps,
                  sums);
    UNROLLED for (int first = 0; first < rows * TILE_ROWS; first += 4) {
        quad parts[4] = {0};
        UNROLLED for (int i = first; i < smaller(first + 4, rows * TILE_ROWS); i++)
            parts[i - first] = fold(sums[i % TILE_ROWS][i / TILE_ROWS]);
        quad four = add_pairs(add_pairs(parts[0], parts[1]), add_pairs(parts[2], parts[3]));
        memcpy(totals + first, &four, sizeof four);
    }
}

/* One chunk of up to TILE_ROWS rows of weights. */
typedef struct {
    const void *weights;
    int64_t pitch, unit, units, first;
    uint32_t starts[TILE_ROWS];
} Panel;

/* Add the panel's products with `rows` rows of data to the output, which the first chunk sets. */
OPH_INLINE void add_rows(const Job *job, const Panel *panel, Reading reading, int64_t row, int rows,
                         int64_t steps) {
    uint32_t totals[TILE_VECTORS * TILE_ROWS];
    const uint32_t *data = job->packed + row * job->pitch + panel->first / DEPTH;
    multiply_rows(rows, reading, panel->weights, panel->pitch, data, job->pitch, steps, totals);
    UNROLLED for (int i = 0; i < rows; i++) {
        uint32_t *out = job->out + (row + i) * job->units + panel->unit;
        const uint32_t *before = panel->first ? out : panel->starts;
        UNROLLED for (int j = 0; j < TILE_ROWS; j++)
            if (j < panel->units) out[j] = before[j] + totals[i * TILE_ROWS + j];
    }
}

OPH_INLINE void sweep_rows(const Job *job, const Panel *panel, Reading reading, int64_t row,
                           int64_t end, int64_t steps) {
    /* Fetch the next panel meanwhile, a cache line of each of its rows with every tile. */
    int64_t ahead = (panel->unit + TILE_ROWS) * job->depth + panel->first;
    for (; row + TILE_VECTORS <= end; row += TILE_VECTORS, ahead += 64) {
        UNROLLED for (int j = 0; j < TILE_ROWS; j++)
            __builtin_prefetch((void *)((uintptr_t)job->weights + ahead + j * job->depth), 0, 2);
        add_rows(job, panel, reading, row, TILE_VECTORS, steps);
    }
    for (; row < end; row++) add_rows(job, panel, reading, row, 1, steps);
}

static void multiply_panel(const Job *job, Panel *panel, int64_t row, int64_t end) {
    const int64_t count = smaller(CHUNK, job->depth - panel->first);
    const int64_t steps = ceil_div(count, VECTOR_OPERANDS), padded = steps * VECTOR_OPERANDS;
    const int64_t start = panel->unit * job->depth + panel->first;
    /* The last vector of a row may run into the next row, as it meets zeros in the data. */
    const bool is_inside = start + (TILE_ROWS - 1) * job->depth + padded <= job->units * job->depth;
    if (is_inside && (DEPTH == 4 || end - row <= 2 * TILE_VECTORS)) {
        panel->weights = job->weights + start, panel->pitch = job->depth;
        sweep_rows(job, panel, PLAIN_VECTOR, row, end, steps);
        return;
    }
    _Alignas(64) uint32_t packed[TILE_ROWS][PANEL_PITCH];
    for (int j = 0; j < TILE_ROWS; j++) {
        const int8_t *weights = job->weights + start + smaller(j, panel->units - 1) * job->depth;
        pack_weights((operand *)packed[j], weights, count, padded);
    }
    panel->weights = packed, panel->pitch = sizeof packed[0];
    sweep_rows(job, panel, PACKED_VECTOR, row, end, steps);
}

static int multiply_block(void *closure, int64_t index) {
    const Job *job = closure;
    const int64_t blocks = ceil_div(job->units, TASK_UNITS);
    const int64_t row = index / blocks * TASK_ROWS, unit = index % blocks * TASK_UNITS;
    const int offset = DATA_OFFSET(job->is_signed);
    Panel panel;
    for (panel.first = 0; panel.first < job->depth; panel.first += CHUNK) {
        for (panel.unit = unit; panel.unit < smaller(unit + TASK_UNITS, job->units);
             panel.unit += TILE_ROWS) {
            panel.units = smaller(TILE_ROWS, job->units - panel.unit);
            for (int j = 0; j < panel.units && panel.first == 0; j++) {
                const int8_t *weights = job->weights + (panel.unit + j) * job->depth;
                panel.starts[j] = job->bias ? (uint32_t)job->bias[panel.unit + j] : 0;
                if (offset) panel.starts[j] -= (uint32_t)offset * total_of(weights, job->depth);
            }
            multiply_panel(job, &panel, row, smaller(row + TASK_ROWS, job->rows));
        }
    }
    return OPH_OK;
}

static int pack_data(void *closure, int64_t row) {
    const Job *job = closure;
    pack_row((operand *)(job->packed + row * job->pitch), job->data + row * job->depth, job->depth,
             job->pitch * DEPTH, coding_of(job->is_signed, DATA_OFFSET(job->is_signed)));
    return OPH_OK;
}

OPH_EXPORT int64_t scratch_words(int64_t rows, int64_t depth) {
    return rows * spread(ceil_div(depth, DEPTH)) + LINE_WORDS;
}

/* data: (rows, depth) bytes. weights: (units, depth). bias: (units,) or NULL. */
OPH_EXPORT int multiply(const void *data, int is_signed, const int8_t *weights, const int32_t *bias,
                        int32_t *out, uint32_t *scratch, int64_t rows, int64_t units,
                        int64_t depth) {
    Job job = {data, weights, bias,  line_aligned(scratch),           (uint32_t *)out,
               rows, units,   depth, spread(ceil_div(depth, DEPTH)), is_signed};
    oph_parallel_for(pack_data, &job, rows, rows * depth / 4);
    const int64_t tasks = ceil_div(rows, TASK_ROWS) * ceil_div(units, TASK_UNITS);
    return oph_parallel_for(multiply_block, &job, tasks, rows * units * depth / 4);
}
