/* The matrix product for use inside pool tasks, where BLAS may not be called.
 *
 * Everything runs on the calling thread, allocates nothing and keeps no state. Each name exists
 * with the suffixes _f32 and _f64. Steps count elements, sizes may be 0, and C overlaps neither A
 * nor B. The bits of an element of C depend on its own row of A and column of B alone.
 *
 *   matrix            {data, row_step, column_step}: an operand in any layout
 *   matmul            C = A B, or C += A B. Packs B as it goes
 *   matmul_pack       lays out up to `matmul_width` columns of B as a panel, to be used many times
 *   matmul_panel      the product with one panel. C is still in cache afterwards, for an epilogue
 *   matmul_step       the micro-kernel's one step, for a kernel that feeds or finishes tiles itself
 *   vector_transpose  and `vector_sum`: for a kernel that writes panels itself
 *
 * A panel is `depth` rows of `matmul_width` elements, zero from the last column to the end of its
 * vector. A is only ever read one element at a time, so it needs no packing. */
#ifndef OPHOST_OPS_MATMUL_H
#define OPHOST_OPS_MATMUL_H

#include <stdbool.h>
#include <string.h>

#include "loops.h"

/* A tile of C stays in registers, beside one row of the panel and one element of A. */
#if defined(__AVX512F__)
enum { MATMUL_ROWS = 6, MATMUL_VECTORS = 4 }; /* 24 + 4 + 1 of 32 */
#elif defined(__aarch64__)
enum { MATMUL_ROWS = 6, MATMUL_VECTORS = 3 }; /* 18 + 3 + 6 of 32: GCC loads A's column at once */
#elif defined(__FMA__)
enum { MATMUL_ROWS = 6, MATMUL_VECTORS = 2 }; /* 12 + 2 + 1 of 16 */
#else
enum { MATMUL_ROWS = 4, MATMUL_VECTORS = 2 }; /* 8 + 2 + 1 of 16, and the unfused products */
#endif

/* The rows of a panel that stay in the first-level cache while A streams past them. */
enum { MATMUL_DEPTH = 20 * 1024 / (MATMUL_VECTORS * OPH_VECTOR_BYTES) };
/* The rows of A that, at that depth, stay in the second level while the panels go past. */
enum { MATMUL_HEIGHT = 192 };

/* Blocks are equal, as a thin last one would cost a whole pass over C. */
OPH_INLINE int64_t matmul_depth_block(int64_t depth) {
    return depth <= MATMUL_DEPTH ? depth : ceil_div(depth, ceil_div(depth, MATMUL_DEPTH));
}

/* For a body that is included once per type, with REAL, REAL_BYTES and TYPED(name) defined. */
#define LANES (OPH_VECTOR_BYTES / REAL_BYTES)
#define VECTOR TYPED(vector)
#define MATRIX TYPED(matrix)
#define PANEL TYPED(matmul_width)
/* A tile's sums. Of a plain type: as VECTORs, GCC copies them between registers on every step. */
#define MATMUL_SUMS(type, name) \
    type __attribute__((vector_size(OPH_VECTOR_BYTES))) name[MATMUL_ROWS][MATMUL_VECTORS]

#define REAL float
#define REAL_BYTES 4
#define TYPED(name) name##_f32
#include "lanes.h"
#include "matmul_body.h"
#undef REAL
#undef REAL_BYTES
#undef TYPED

#define REAL double
#define REAL_BYTES 8
#define TYPED(name) name##_f64
#include "lanes.h"
#include "matmul_body.h"
#undef REAL
#undef REAL_BYTES
#undef TYPED

#endif
