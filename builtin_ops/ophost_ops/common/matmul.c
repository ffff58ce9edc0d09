/* The product of matmul.h, for Python. C is contiguous; A and B have the steps given. */
#include "matmul.h"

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
