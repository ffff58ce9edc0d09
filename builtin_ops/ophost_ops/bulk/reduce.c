/* The sum, maximum or minimum of contiguous (outer, terms, inner) floats along the terms.
 * The terms are cut into pieces of `piece`, and `out` is (outer, pieces, inner). No extent is 0.
 * Sums are taken in float64, and NaN wins a maximum or a minimum. */
#include <math.h>

#include "../common/loops.h"

enum {
    WIDTH = 1024, /* the results of a task, at most */
    SHARE = 8192, /* the terms of a task, if they fit in that */
    WAYS = 32,    /* accumulators that hide the latency of an addition */
};

typedef struct {
    const void *in;
    void *out;
    int64_t out_bytes, outer, terms, inner, piece;
    double divisor;
    int64_t pieces, depth, across; /* a task takes `depth` outer positions, if there is one piece */
} Job;

#define BITS_OF(a) typeof(_Generic(a, float: (int32_t)0, double: (int64_t)0))
/* `value`, or NaN if `a` is. A second condition would make the compiler branch, and stay scalar. */
#define UNLESS_NAN(a, value)                                                                  \
    ({                                                                                        \
        union { TOTAL real; BITS_OF(a) bits; } both = {value};                                \
        both.bits |= -(typeof(both.bits))((a) != (a));                                        \
        both.real;                                                                            \
    })

#define START 0
#define COMBINE(a, b) ((a) + (b))
#define NAMED(name) sum_float_##name
#define IN float
#define TOTAL double
#include "reduce_body.h"
#define NAMED(name) sum_double_##name
#define IN double
#define TOTAL double
#include "reduce_body.h"
#undef START
#undef COMBINE

#define START -INFINITY
#define COMBINE(a, b) UNLESS_NAN(a, (a) > (b) ? (a) : (b))
#define NAMED(name) max_float_##name
#define IN float
#define TOTAL float
#include "reduce_body.h"
#define NAMED(name) max_double_##name
#define IN double
#define TOTAL double
#include "reduce_body.h"
#undef START
#undef COMBINE

#define START INFINITY
#define COMBINE(a, b) UNLESS_NAN(a, (a) < (b) ? (a) : (b))
#define NAMED(name) min_float_##name
#define IN float
#define TOTAL float
#include "reduce_body.h"
#define NAMED(name) min_double_##name
#define IN double
#define TOTAL double
#include "reduce_body.h"

/* `kind` counts sum, max, min. Each result is divided by `divisor`. */
OPH_EXPORT int reduce(int kind, const void *in, int64_t in_bytes, void *out, int64_t out_bytes,
                      int64_t outer, int64_t terms, int64_t inner, int64_t piece, double divisor) {
    static const oph_task tasks[][2] = {{sum_float_task, sum_double_task},
                                        {max_float_task, max_double_task},
                                        {min_float_task, min_double_task}};
    Job job = {in, out, out_bytes, outer, terms, inner, piece, divisor};
    job.pieces = (terms + piece - 1) / piece;
    job.depth = job.pieces > 1 ? 1 : smaller(WIDTH, SHARE / (terms * inner) + 1);
    job.across = (inner + WIDTH - 1) / WIDTH;
    int64_t count = (outer + job.depth - 1) / job.depth * job.pieces * job.across;
    return oph_parallel_for(tasks[kind][in_bytes == 8], &job, count, outer * terms * inner);
}
