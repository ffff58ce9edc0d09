/* Arithmetic on counts and indices, and unrolling: what the loops of every kernel are made with. */
#ifndef OPHOST_OPS_LOOPS_H
#define OPHOST_OPS_LOOPS_H

#include "ophost.h"

/* Goes before a `for` of a constant length, so that the arrays it indexes can be registers. */
#define UNROLLED _Pragma("GCC unroll 16")

OPH_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
OPH_INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

/* For a >= 0 and b > 0. */
OPH_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

#endif
