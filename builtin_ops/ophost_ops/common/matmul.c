/* The product of matmul.h for Python: on the pool in float32, and as it is, to be tested. */
#include "matmul.h"

/* An operand's steps along two batch axes, its rows and its columns. */
typedef struct {
    int64_t outer, inner, row, column;
} Steps;

/* The table that Python passes as int64. C is contiguous along its rows. */
typedef struct {
    int64_t outer, inner, rows, columns, depth;
    Steps a, b, c, bias;
} Product;

typedef struct {
    const Product *p;
    const float *a, *b, *bias;
    float *c;
    int64_t row_block, column_block;
    bool takes_dots, adds_rows;
} Job;

enum { WIDTH = OPH_VECTOR_BYTES / sizeof(float), DOT_ROWS = 3, DOT_COLUMNS = 4 };

/* With the depth contiguous in both operands, vectors can run along it, and nothing is packed. */
OPH_INLINE void dot_tile(int rows, int64_t columns, int64_t depth, const float *a, int64_t a_step,
                         const float *b, int64_t b_step, float *c, int64_t c_step) {
    float __attribute__((vector_size(OPH_VECTOR_BYTES))) sums[DOT_ROWS][DOT_COLUMNS];
    const float *b_rows[DOT_COLUMNS];
    UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) {
        b_rows[j] = b + smaller(j, columns - 1) * b_step;
        UNROLLED for (int i = 0; i < rows; i++) sums[i][j] = (vector_f32){0};
    }
    int64_t whole = depth / WIDTH * WIDTH;
    for (int64_t k = 0; k < whole; k += WIDTH)
        UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) {
            vector_f32 right = *(const vector_f32 *)(b_rows[j] + k);
            UNROLLED for (int i = 0; i < rows; i++)
                sums[i][j] += *(const vector_f32 *)(a + i * a_step + k) * right;
        }
    float totals[DOT_ROWS][DOT_COLUMNS];
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) totals[i][j] = vector_sum_f32(sums[i][j]);
    for (int64_t k = whole; k < depth; k++)
        UNROLLED for (int i = 0; i < rows; i++)
            UNROLLED for (int j = 0; j < DOT_COLUMNS; j++)
                totals[i][j] += a[i * a_step + k] * b_rows[j][k];
    for (int i = 0; i < rows; i++, c += c_step)
        for (int j = 0; j < columns; j++) c[j] = totals[i][j];
}

#define DOT_TILE(rows)                                                                          \
    static __attribute__((noinline)) void dot_##rows(                                           \
        int64_t columns, int64_t depth, const float *a, int64_t a_step, const float *b,         \
        int64_t b_step, float *c, int64_t c_step) {                                             \
        dot_tile(rows, columns, depth, a, a_step, b, b_step, c, c_step);                        \
    }
DOT_TILE(1) DOT_TILE(2) DOT_TILE(3)

static void dots(int64_t rows, int64_t columns, int64_t depth, matrix_f32 a, matrix_f32 b, float *c,
                 int64_t c_step) {
    for (int64_t j = 0; j < columns; j += DOT_COLUMNS)
        for (int64_t i = 0; i < rows; i += DOT_ROWS)
            (rows - i == 1 ? dot_1 : rows - i == 2 ? dot_2 : dot_3)(
                smaller(DOT_COLUMNS, columns - j), depth, a.data + i * a.row_step, a.row_step,
                b.data + j * b.column_step, b.column_step, c + i * c_step + j, c_step);
}

/* A few rows do not repay packing B, so its rows are scaled and added where they are. */
static void add_rows(int64_t rows, int64_t columns, int64_t depth, matrix_f32 a, matrix_f32 b,
                     float *c, int64_t c_step) {
    for (int64_t i = 0; i < rows; i++) memset(c + i * c_step, 0, columns * sizeof(float));
    for (int64_t k = 0; k < depth; k++)
        for (int64_t i = 0; i < rows; i++) {
            float factor = a.data[i * a.row_step + k * a.column_step];
            float *restrict to = c + i * c_step;
            for (int64_t j = 0; j < columns; j++) to[j] += factor * b.data[k * b.row_step + j];
        }
}

static int multiply_block(void *closure, int64_t index) {
    const Job *job = closure;
    const Product *p = job->p;
    int64_t across = ceil_div(p->columns, job->column_block);
    int64_t down = ceil_div(p->rows, job->row_block);
    int64_t column = index % across * job->column_block;
    int64_t row = (index /= across) % down * job->row_block;
    int64_t inner = (index /= down) % p->inner, outer = index / p->inner;
    int64_t rows = smaller(job->row_block, p->rows - row);
    int64_t columns = smaller(job->column_block, p->columns - column);
#define START(x) (job->x + outer * p->x.outer + inner * p->x.inner)
    matrix_f32 a = {START(a) + row * p->a.row, p->a.row, p->a.column};
    matrix_f32 b = {START(b) + column * p->b.column, p->b.row, p->b.column};
    float *c = START(c) + row * p->c.row + column;
    if (job->takes_dots) dots(rows, columns, p->depth, a, b, c, p->c.row);
    else if (job->adds_rows) add_rows(rows, columns, p->depth, a, b, c, p->c.row);
    else matmul_f32(rows, columns, p->depth, a, b, c, p->c.row, false);
    for (int64_t i = 0; job->bias && i < rows; i++, c += p->c.row) {
        const float *bias = START(bias) + (row + i) * p->bias.row + column * p->bias.column;
        float same = *bias;
        if (p->bias.column) for (int64_t j = 0; j < columns; j++) c[j] += bias[j];
        else for (int64_t j = 0; j < columns; j++) c[j] += same;
    }
#undef START
    return OPH_OK;
}

enum { ENOUGH_TASKS = 16, MOST_COLUMNS = 256, MOST_DOT_ROWS = 24 };

/* No size is 0. `bias` may be null. */
OPH_EXPORT int multiply_on_pool(const int64_t *product, const float *a, const float *b,
                                const float *bias, float *c) {
    const Product *p = (const Product *)product;
    Job job = {p, a, b, bias, c};
    job.takes_dots = p->a.column == 1 && p->b.row == 1 && p->depth >= 64 &&
                     (p->rows <= MOST_DOT_ROWS || p->columns < 8);
    job.adds_rows = p->b.column == 1 && p->rows <= 2 && p->columns >= 64;
    /* Columns are split first: each block of rows packs B again. */
    int64_t batch = p->outer * p->inner, panels = ceil_div(p->columns, matmul_width_f32);
    int64_t down = ceil_div(p->rows, 2 * MATMUL_HEIGHT - MATMUL_ROWS);
    int64_t across = smaller(panels, ceil_div(ENOUGH_TASKS, batch * down));
    job.column_block = smaller(ceil_div(panels, across) * matmul_width_f32, MOST_COLUMNS);
    if (job.adds_rows) job.column_block = 2 * MOST_COLUMNS; /* long runs of each row */
    across = ceil_div(p->columns, job.column_block);
    if (batch * down * across < ENOUGH_TASKS / 2)
        down = smaller(ceil_div(p->rows, 24), ceil_div(ENOUGH_TASKS / 2, batch * across));
    job.row_block = ceil_div(ceil_div(p->rows, down), MATMUL_ROWS) * MATMUL_ROWS;
    int64_t tasks = batch * across * ceil_div(p->rows, job.row_block);
    int64_t work = batch * (p->rows + 4) * p->columns * p->depth / 8;
    return oph_parallel_for(multiply_block, &job, tasks, work);
}

OPH_EXPORT void multiply_f32(int64_t rows, int64_t columns, int64_t depth,
                             const float *a, int64_t a_row_step, int64_t a_column_step,
                             const float *b, int64_t b_row_step, int64_t b_column_step,
                             float *c, int accumulate) {
    matmul_f32(rows, columns, depth, (matrix_f32){a, a_row_step, a_column_step},
               (matrix_f32){b, b_row_step, b_column_step}, c, columns, accumulate);
}

OPH_EXPORT void multiply_f64(int64_t rows, int64_t columns, int64_t depth,
                             const double *a, int64_t a_row_step, int64_t a_column_step,
                             const double *b, int64_t b_row_step, int64_t b_column_step,
                             double *c, int accumulate) {
    matmul_f64(rows, columns, depth, (matrix_f64){a, a_row_step, a_column_step},
               (matrix_f64){b, b_row_step, b_column_step}, c, columns, accumulate);
}
