/* The product that matmul.h describes, which includes this once per type. */

enum { PANEL = MATMUL_VECTORS * LANES };

typedef struct {
    const REAL *data;
    int64_t row_step, column_step;
} MATRIX;

/* The part of a matrix that starts at this element. */
OPH_INLINE MATRIX TYPED(matrix_from)(MATRIX m, int64_t row, int64_t column) {
    return (MATRIX){m.data + row * m.row_step + column * m.column_step, m.row_step, m.column_step};
}

/* Store the first `lanes` of each row's vector, whose others would overhang C. */
static __attribute__((noinline)) void TYPED(matmul_edge)(int rows, int64_t lanes, VECTOR *edge,
                                                         REAL *c, int64_t c_step, bool accumulate) {
    for (int i = 0; i < rows; i++, c += c_step)
        UNROLLED for (int j = 0; j < LANES - 1; j++) {
            if (j == lanes) break;
            c[j] = accumulate ? c[j] + edge[i][j] : edge[i][j];
        }
}

/* Add the products of element `at` of each row of A with one row of a panel.
 * `rows` and `vectors` are constants, so that `sums` is registers. */
OPH_INLINE void TYPED(matmul_step)(int rows, int vectors, MATMUL_SUMS(REAL, sums),
                                   const REAL *const *a, int64_t at, const REAL *panel_row) {
    VECTOR b[MATMUL_VECTORS];
    UNROLLED for (int j = 0; j < vectors; j++) b[j] = ((const VECTOR *)panel_row)[j];
    UNROLLED for (int i = 0; i < rows; i++) {
        REAL factor = a[i][at];
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += factor * b[j];
    }
}

OPH_INLINE void TYPED(matmul_tile)(int rows, int vectors, int64_t columns, int64_t depth, MATRIX a,
                                   const REAL *panel, REAL *c, int64_t c_step, bool accumulate,
                                   int64_t panel_step, REAL *copy) {
    MATMUL_SUMS(REAL, sums);
    const REAL *a_rows[MATMUL_ROWS];
    UNROLLED for (int i = 0; i < rows; i++) {
        __builtin_prefetch(c + i * c_step, 1);
        __builtin_prefetch(c + i * c_step + columns - 1, 1);
        a_rows[i] = a.data + i * a.row_step;
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = (VECTOR){0};
    }
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k++, panel += panel_step) {
        TYPED(matmul_step)(rows, vectors, sums, a_rows, k * a.column_step, panel);
        if (!copy) continue;
        UNROLLED for (int j = 0; j < vectors; j++)
            ((VECTOR *)(copy + k * PANEL))[j] = ((const VECTOR *)panel)[j];
        /* The next panel's rows are too far apart for the processor to fetch them itself. */
        UNROLLED for (int at = 2 * PANEL - 1; at >= PANEL; at -= 64 / REAL_BYTES)
            __builtin_prefetch(panel + at, 0, 2);
    }
    int64_t last = (vectors - 1) * LANES;
    bool overhangs = columns < last + LANES;
    VECTOR edge[MATMUL_ROWS];
    UNROLLED for (int i = 0; i < rows; i++) {
        VECTOR *row = (VECTOR *)(c + i * c_step);
        UNROLLED for (int j = 0; j < vectors; j++) {
            if (j == vectors - 1 && overhangs) edge[i] = sums[i][j];
            else if (accumulate) row[j] += sums[i][j];
            else row[j] = sums[i][j];
        }
    }
    if (overhangs) TYPED(matmul_edge)(rows, columns - last, edge, c + last, c_step, accumulate);
}

/* Each size of tile is a function of its own: GCC spills the sums if they share one. */
#define TILE(name, rows, vectors)                                                                \
    static __attribute__((noinline)) void TYPED(matmul_##name##_by_##vectors)(                   \
        int64_t columns, int64_t depth, const MATRIX *a, const REAL *panel, REAL *c,             \
        int64_t c_step, bool accumulate) {                                                       \
        TYPED(matmul_tile)(rows, smaller(vectors, MATMUL_VECTORS), columns, depth, *a, panel, c, \
                           c_step, accumulate, PANEL, NULL);                                     \
    }
#define TILES(name, rows) \
    TILE(name, rows, 1) TILE(name, rows, 2) TILE(name, rows, 3) TILE(name, rows, 4)
TILES(whole, MATMUL_ROWS) TILES(four, 4) TILES(two, 2) TILES(one, 1)
#undef TILES
#undef TILE

/* A whole tile that reads B in place, and packs it for the others behind its own arithmetic. */
static __attribute__((noinline, nonnull, unused)) void TYPED(matmul_packing)(
    int64_t depth, MATRIX a, MATRIX b, REAL *panel, REAL *c, int64_t c_step, bool accumulate) {
    TYPED(matmul_tile)(MATMUL_ROWS, MATMUL_VECTORS, PANEL, depth, a, b.data, c, c_step, accumulate,
                       b.row_step, panel);
}

/* C (rows x columns) is, or gains, A (rows x depth) times a panel of 1 to PANEL columns. */
static inline void TYPED(matmul_panel)(int64_t rows, int64_t columns, int64_t depth, MATRIX a,
                                       const REAL *panel, REAL *c, int64_t c_step,
                                       bool accumulate) {
#define TILE(name, height)                                                                \
    ((columns <= LANES                              ? TYPED(matmul_##name##_by_1)         \
      : MATMUL_VECTORS == 2 || columns <= 2 * LANES ? TYPED(matmul_##name##_by_2)         \
      : MATMUL_VECTORS == 3 || columns <= 3 * LANES ? TYPED(matmul_##name##_by_3)         \
                                                    : TYPED(matmul_##name##_by_4))(       \
         columns, deep, &rest, panel + k * PANEL, to, c_step, accumulate || k > 0),       \
     left -= height, rest.data += height * a.row_step, to += height * c_step)
    int64_t block = matmul_depth_block(depth), k = 0;
    do {
        int64_t deep = smaller(block, depth - k), left = rows;
        MATRIX rest = TYPED(matrix_from)(a, 0, k);
        REAL *to = c;
        /* Two rows have too few sums to hide the latency, so 8 are 4 + 4 rather than 6 + 2. */
        while (left >= MATMUL_ROWS && !(MATMUL_ROWS == 6 && left == 8)) TILE(whole, MATMUL_ROWS);
        while (MATMUL_ROWS > 4 && left >= 4) TILE(four, 4);
        if (left >= 2) TILE(two, 2);
        if (left >= 1) TILE(one, 1);
    } while ((k += block) < depth);
#undef TILE
}

/* Copy B (depth x columns, with at most PANEL columns) into a panel. */
static inline void TYPED(matmul_pack)(int64_t depth, int64_t columns, MATRIX b, REAL *panel) {
    if (b.column_step == 1 && columns == PANEL) { /* in one pass, as each row is a whole line */
        for (const REAL *from = b.data; depth-- > 0; from += b.row_step, panel += PANEL)
            UNROLLED for (int j = 0; j < MATMUL_VECTORS; j++)
                ((VECTOR *)panel)[j] = ((const VECTOR *)from)[j];
        return;
    }
    for (int64_t j = 0; j < columns; j += LANES) {
        int64_t lanes = smaller(LANES, columns - j), k = 0;
        const REAL *from = b.data + j * b.column_step;
        if (b.column_step == 1 && lanes == LANES) {
            for (; k < depth; k++)
                *(VECTOR *)(panel + k * PANEL + j) = *(const VECTOR *)(from + k * b.row_step);
        } else if (b.row_step == 1) {
            for (; k + LANES <= depth; k += LANES) {
                VECTOR square[LANES];
                UNROLLED for (int i = 0; i < LANES; i++) {
                    square[i] = (VECTOR){0};
                    if (i < lanes) square[i] = *(const VECTOR *)(from + i * b.column_step + k);
                }
                TYPED(vector_transpose)(square);
                UNROLLED for (int i = 0; i < LANES; i++)
                    *(VECTOR *)(panel + (k + i) * PANEL + j) = square[i];
            }
        }
        for (; k < depth; k++) {
            REAL *to = panel + k * PANEL + j;
            *(VECTOR *)to = (VECTOR){0};
            for (int64_t i = 0; i < lanes; i++) to[i] = from[k * b.row_step + i * b.column_step];
        }
    }
}

/* C (rows x columns) is, or gains, A (rows x depth) times B (depth x columns). */
static inline void TYPED(matmul)(int64_t rows, int64_t columns, int64_t depth, MATRIX a, MATRIX b,
                                 REAL *c, int64_t c_step, bool accumulate) {
    _Alignas(64) REAL panel[MATMUL_DEPTH * PANEL];
    int64_t block = matmul_depth_block(depth), k = 0;
    do {
        int64_t deep = smaller(block, depth - k);
        for (int64_t i = 0, high; i < rows; i += high) {
            /* A few last rows would not repay packing B again. */
            high = rows - i < 2 * MATMUL_HEIGHT ? rows - i : MATMUL_HEIGHT;
            for (int64_t j = 0; j < columns; j += PANEL) {
                int64_t wide = smaller(PANEL, columns - j);
                MATRIX source = TYPED(matrix_from)(b, k, j);
                int64_t row = 0;
                if (b.column_step == 1 && wide == PANEL && high >= MATMUL_ROWS) {
                    TYPED(matmul_packing)(deep, TYPED(matrix_from)(a, i, k), source, panel,
                                          c + i * c_step + j, c_step, accumulate || k > 0);
                    row = MATMUL_ROWS;
                } else {
                    TYPED(matmul_pack)(deep, wide, source, panel);
                }
                TYPED(matmul_panel)(high - row, wide, deep, TYPED(matrix_from)(a, i + row, k),
                                    panel, c + (i + row) * c_step + j, c_step, accumulate || k > 0);
            }
        }
    } while ((k += block) < depth);
}
