/* The arithmetic of boxes in C, which agrees with geometry.py to the last bit. Include this first:
 * from its middle on, no multiplication is fused with an addition, because the last bit of an
 * overlap decides a tie with a threshold. */
#ifndef OPHOST_OPS_BOX_GEOMETRY_H
#define OPHOST_OPS_BOX_GEOMETRY_H

#include <stdlib.h>
#include <string.h>

#include "../../common/loops.h"
#include "../../common/real_vector.h"

/* These two are never inlined, so that they keep their fused operations. */

/* Replace `count` vectors by their exponentials, rounded as `vmath.exp` rounds them. */
static __attribute__((noinline)) void exponentials(vector *x, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
#if REAL_BYTES == 4
        vector r = lower(splat(89), higher(splat(-176), x[i])), p;
        unsigned_bits exponent;
        reduce_exp(&r, &p, &exponent, 1, 2 * BIAS);
        vector first = power_of_two(exponent >> 1);
        x[i] = ((p * (r * r) + r) * first + first) * power_of_two(exponent - (exponent >> 1));
#else
        exp_in_place(x + i, 1, 0);
#endif
    }
}

static __attribute__((noinline)) void logarithms(vector *x, int64_t count) {
    for (int64_t i = 0; i < count; i++) x[i] = logarithm(x[i]);
}

#ifdef __clang__
#pragma clang fp contract(off)
#else
#pragma GCC optimize("fp-contract=off")
#endif

#define HALF ((real)0.5)

typedef struct { real low[2], high[2], area; } Box;     /* x, then y */
typedef struct { vector low[2], high[2], area; } Boxes; /* one in each lane */

OPH_INLINE int64_t vectors_for(int64_t count) { return (count + LANES - 1) / LANES; }

/* `b` if either is NaN. */
OPH_INLINE real larger_real(real a, real b) { return a > b ? a : b; }
OPH_INLINE real smaller_real(real a, real b) { return a < b ? a : b; }

/* From 0 to `end`. NaN stays NaN. */
OPH_INLINE real clamped(real value, real end) { return larger_real(0, smaller_real(end, value)); }

OPH_INLINE real area_of(real width, real height) {
    return larger_real(0, width) * larger_real(0, height);
}

/* `pad` is added to every difference of two corners: 1 where they are inclusive pixels, else 0. */
OPH_INLINE Box corner_box(const real *c, real pad) {
    return (Box){{c[0], c[1]}, {c[2], c[3]}, area_of(c[2] - c[0] + pad, c[3] - c[1] + pad)};
}

OPH_INLINE Box centre_box(const real *c) {
    real x = c[2] * HALF, y = c[3] * HALF;
    return (Box){{c[0] - x, c[1] - y}, {c[0] + x, c[1] + y}, area_of(c[2], c[3])};
}

OPH_INLINE void set_lane(Boxes *boxes, int lane, const Box *box) {
    EACH(axis, 2) {
        boxes->low[axis][lane] = box->low[axis];
        boxes->high[axis][lane] = box->high[axis];
    }
    boxes->area[lane] = box->area;
}

OPH_INLINE Boxes in_every_lane(const Box *box) {
    return (Boxes){{splat(box->low[0]), splat(box->low[1])},
                   {splat(box->high[0]), splat(box->high[1])},
                   splat(box->area)};
}

/* Intersection over union. It is NaN if neither box has an area. */
OPH_INLINE vector iou(const Boxes *a, const Boxes *b, real pad) {
    vector width = lower(a->high[0], b->high[0]) - higher(a->low[0], b->low[0]) + pad;
    vector height = lower(a->high[1], b->high[1]) - higher(a->low[1], b->low[1]) + pad;
    vector shared = higher(splat(0), width) * higher(splat(0), height);
    return shared / (a->area + b->area - shared);
}

OPH_INLINE int any_lane(bits where) {
#if defined(__x86_64__) && OPH_VECTOR_BYTES == 64
    return _mm512_test_epi32_mask((__m512i)where, (__m512i)where) != 0;
#elif defined(__x86_64__)
    return X86(movemask)((vector)where) != 0;
#else
    real_bits found = 0;
    for (int lane = 0; lane < LANES; lane++) found |= where[lane];
    return found != 0;
#endif
}

/* The first `count` values, or a whole vector if there are more. Other lanes are zero. */
OPH_INLINE vector load_some(const real *values, int64_t count) {
    if (count >= LANES) return AT(values);
    vector some = {0};
    for (int lane = 0; lane < count; lane++) some[lane] = values[lane];
    return some;
}

OPH_INLINE void fill(real *values, int64_t count, real value) {
    for (int64_t i = 0; i < count; i++) values[i] = value;
}

static inline void release(void *pointer) { free(*(void **)pointer); }

/* Declare an array that is freed at the end of its block, or return OPH_NO_MEMORY. It has room
 * for LANES more elements, so that its last vector may be whole. */
#define SCRATCH(type, name, count)                                                                 \
    __attribute__((cleanup(release))) type *name = malloc(((count) + LANES) * sizeof(type));       \
    if (!name) return OPH_NO_MEMORY

#endif
