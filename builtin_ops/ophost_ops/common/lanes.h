/* Moves between the lanes of vectors. Include it once per type, with REAL, REAL_BYTES, LANES,
 * VECTOR and TYPED(name) defined. EACH_LANE and SHUFFLE then serve that type. */
#include "loops.h"

typedef OPH_VECTOR(REAL) VECTOR;

#define EACH_2(f, x, i) f(i, x), f(i + 1, x)
#define EACH_4(f, x, i) EACH_2(f, x, i), EACH_2(f, x, i + 2)
#define EACH_8(f, x, i) EACH_4(f, x, i), EACH_4(f, x, i + 4)
#undef EACH_LANE
#if LANES == 2
#define EACH_LANE(f, x) EACH_2(f, x, 0)
#elif LANES == 4
#define EACH_LANE(f, x) EACH_4(f, x, 0)
#elif LANES == 8
#define EACH_LANE(f, x) EACH_8(f, x, 0)
#else
#define EACH_LANE(f, x) EACH_8(f, x, 0), EACH_8(f, x, 8)
#endif

/* Lane i of the result is lane source(i, x) of a and b laid end to end. */
#if defined(__clang__)
#define SHUFFLE(a, b, source, x) __builtin_shufflevector(a, b, EACH_LANE(source, x))
#else
#if REAL_BYTES == 4
typedef OPH_VECTOR(int32_t) TYPED(lane_numbers);
#else
typedef OPH_VECTOR(int64_t) TYPED(lane_numbers);
#endif
#define SHUFFLE(a, b, source, x) \
    __builtin_shuffle(a, b, (TYPED(lane_numbers)){EACH_LANE(source, x)})
#endif

/* A shuffle that stays within each group of 16 bytes is one instruction everywhere. */
#define GROUP (16 / REAL_BYTES)
#define ZIP(i, half) ((i) / GROUP * GROUP + half * GROUP / 2 + (i) % GROUP / 2 + (i) % 2 * LANES)
#define EVEN_RUNS(i, run) ((i) & (run) ? LANES + (i) - (run) : (i))
#define ODD_RUNS(i, run) ((i) & (run) ? LANES + (i) : (i) + (run))
#define PARTNER(i, distance) ((i) ^ (distance))

/* Swap the odd runs of lanes in each vector with the even runs in the one `run` further on. */
#define SWAP_RUNS(rows, run)                            \
    UNROLLED for (int i = 0; i < LANES; i++) {          \
        if (i & (run)) continue;                        \
        VECTOR a = rows[i], b = rows[i + (run)];        \
        rows[i] = SHUFFLE(a, b, EVEN_RUNS, run);        \
        rows[i + (run)] = SHUFFLE(a, b, ODD_RUNS, run); \
    }

/* Transpose a square of LANES vectors in place. */
OPH_INLINE void TYPED(vector_transpose)(VECTOR *rows) {
    UNROLLED for (int done = 1; done < GROUP; done *= 2) {
        VECTOR zipped[LANES];
        UNROLLED for (int i = 0; i < LANES; i += 2) {
            int first = i / GROUP * GROUP + i % GROUP / 2;
            zipped[i] = SHUFFLE(rows[first], rows[first + GROUP / 2], ZIP, 0);
            zipped[i + 1] = SHUFFLE(rows[first], rows[first + GROUP / 2], ZIP, 1);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
#if OPH_VECTOR_BYTES >= 32
    SWAP_RUNS(rows, GROUP)
#endif
#if OPH_VECTOR_BYTES >= 64
    SWAP_RUNS(rows, 2 * GROUP)
#endif
}

OPH_INLINE REAL TYPED(vector_sum)(VECTOR v) {
#if LANES > 8
    v += SHUFFLE(v, v, PARTNER, 8);
#endif
#if LANES > 4
    v += SHUFFLE(v, v, PARTNER, 4);
#endif
#if LANES > 2
    v += SHUFFLE(v, v, PARTNER, 2);
#endif
    return v[0] + v[1];
}

#undef GROUP
#undef ZIP
#undef EVEN_RUNS
#undef ODD_RUNS
#undef PARTNER
#undef SWAP_RUNS
