/* Runs a list of elementwise steps on broadcast arrays, a block at a time, so that what passes from
 * one step to the next stays in the first cache. blocks.py writes the list.
 * The arrays are contiguous. `out` may be one of them, and overlaps none otherwise. */
#include <string.h>

#include "../common/loops.h"
#include "../common/real_vector.h"
#include "functions.h"

enum {
    STRIDE = GANG * LANES,
    BLOCK = 2048 / REAL_BYTES,
    PITCH = BLOCK + STRIDE, /* `gather` may write a vector past the end */
    BLOCKS_PER_TASK = 8,
    MOST_ARRAYS = 8,
};

/* In the order of `PRIMITIVES` in tracing.py. */
enum {
    CONSTANT, FIELD, CALL, COPY, NEGATIVE, ABSOLUTE, SIGN, SQRT, ADD, SUBTRACT, MULTIPLY, DIVIDE,
    MAXIMUM, MINIMUM, GREATER, GREATER_EQUAL, EQUAL, NOT_EQUAL, WHERE, RINT, FLOOR,
    EXP, EXPM1, LOG, LOG1P, TANH, ERF, LOG2, LOG10, CBRT, SIN, COS, TAN, ARCSIN, ARCCOS, ARCTAN,
    SINH, COSH, ARCSINH, ARCCOSH, ARCTANH, ERFINV, GAMMALN, HYPOT, REMAINDER, POWER,
};

typedef int (*compiled_loop)(int64_t count, const real **arrays, const void *parameters, real *out);

/* Operands and targets are slots: the arrays come first. The last step writes the result. */
typedef struct {
    int64_t primitive, target;
    union { double constant; int64_t field; compiled_loop loop; };
    int64_t parameters; /* where a compiled loop's are in the program */
    int64_t count, operands[MOST_ARRAYS];
} Step;

/* Then come the extents, each array's strides, the steps and the compiled loops' parameters. */
typedef struct { int64_t size, rank, arrays, slots, numbers, steps, cost, rest[]; } Program;

typedef struct {
    const Program *program;
    real *out;
    const real *arrays[MOST_ARRAYS];
    double fields[2];
} Job;

/* A value that is the same all through a block is kept as STRIDE copies, and does not advance. */
typedef struct { const real *at; int64_t advance; } Slot;

OPH_INLINE void fill(real *to, real value, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) AT(to + i) = splat(value);
}

OPH_INLINE Slot uniform(real *buffer, real value) {
    fill(buffer, value, STRIDE);
    return (Slot){buffer, 0};
}

/* `count` elements of a broadcast array, from the result's position `start` on. */
static Slot gather(const real *array, int64_t rank, const int64_t *extents, const int64_t *strides,
                   int64_t start, int64_t count, real *buffer) {
    int64_t rows = extents[rank - 2], width = extents[rank - 1];
    int64_t row_stride = strides[rank - 2], stride = strides[rank - 1];
    for (int64_t done = 0; done < count;) {
        int64_t rest = start + done, column = rest, row = 0;
        const real *plane = array;
        if (rest >= width) {
            column = rest % width, rest /= width, row = rest % rows, rest /= rows;
            for (int64_t axis = rank - 3; rest; rest /= extents[axis--])
                plane += rest % extents[axis] * strides[axis];
        }
        const real *from = plane + row * row_stride;
        if (!done && column + count <= width) {
            if (!stride) return uniform(buffer, *from);
            if (count % STRIDE == 0) return (Slot){from + column, STRIDE};
        }
        int64_t first = done, end = smaller(count, done + (rows - row) * width - column);
        for (; done < end; from += row_stride, column = 0) {
            int64_t run = smaller(width - column, end - done), repeats = (done - first) / width;
            if (!stride) {
                fill(buffer + done, *from, run);
            } else if (!row_stride && repeats) { /* short rows that repeat double each time */
                run = smaller(repeats * width, end - done);
                memcpy(buffer + done, buffer + done - repeats * width, run * sizeof(real));
            } else if (run < 2 * LANES) {
                for (int64_t i = 0; i < run; i++) buffer[done + i] = from[column + i];
            } else {
                memcpy(buffer + done, from + column, run * sizeof(real));
            }
            done += run;
        }
    }
    fill(buffer + count, 1, -count & (STRIDE - 1)); /* whatever was there might be slow */
    return (Slot){buffer, STRIDE};
}

OPH_INLINE vector truth(bits holds) { return (vector)(holds & (bits)splat(1)); }

#define EACH_GANG(statement)                                                            \
    for (real *end = to + count; to < end;                                              \
         to += STRIDE, a.at += a.advance, b.at += b.advance, c.at += c.advance) {       \
        vector results[GANG];                                                           \
        statement;                                                                      \
        EACH(u, GANG) AT(to + u * LANES) = results[u];                                  \
    }                                                                                   \
    break
#define X AT(a.at + u * LANES)
#define Y AT(b.at + u * LANES)
#define Z AT(c.at + u * LANES)
#define MAP(value) EACH_GANG(EACH(u, GANG) results[u] = (value))
/* The same for a function that takes one element at a time, `x` and perhaps `y`. */
#define EACH_ELEMENT(value)                                                         \
    for (real *end = to + count; to < end;                                          \
         to += STRIDE, a.at += a.advance, b.at += b.advance)                        \
        _Pragma("GCC unroll 1") for (int i = 0; i < STRIDE; i++) {                  \
            real x = a.at[i], y __attribute__((unused)) = b.at[i];                  \
            to[i] = (value);                                                        \
        }                                                                           \
    break

/* The value that a slot has all through the block, or NaN. */
OPH_INLINE real only_value(Slot slot, int64_t count) {
    int differs = 0;
    if (slot.advance)
        for (int64_t i = 0; i < count; i++) differs |= slot.at[i] != slot.at[0];
    return differs ? NAN : slot.at[0];
}

/* The common exponents need no pow. NumPy treats the same five in this way. */
static void raise_to(Slot a, Slot b, Slot c, real *to, int64_t count) {
    real twice = 2 * only_value(b, count);
    switch (twice >= -2 && twice <= 4 && twice == (int)twice ? (int)twice : INT32_MAX) {
    case -2: MAP(1 / X);
    case 0: MAP(splat(1));
    case 1: MAP(square_root(X));
    case 2: MAP(X);
    case 4: MAP(X * X);
    default: EACH_ELEMENT(LIBM(pow)(x, y));
    }
}

/* NaN and the signs of zeros come out as from the NumPy function of the same name. */
OPH_INLINE void apply(int64_t primitive, Slot a, Slot b, Slot c, real *to, int64_t count) {
    switch (primitive) {
    case COPY: MAP(X);
    case NEGATIVE: MAP(-X);
    case ABSOLUTE: MAP(magnitude(X));
    case SIGN:
        MAP((vector)((bits)lower(splat(1), higher(splat(-1), X * INFINITY)) & (bits)(X != 0)));
    case SQRT: MAP(square_root(X));
    case ADD: MAP(X + Y);
    case SUBTRACT: MAP(X - Y);
    case MULTIPLY: MAP(X * Y);
    case DIVIDE: MAP(X / Y);
    case MAXIMUM: MAP(choose((bits)(X != X), X, higher(X, Y)));
    case MINIMUM: MAP(choose((bits)(X != X), X, lower(X, Y)));
    case GREATER: MAP(truth((bits)(X > Y)));
    case GREATER_EQUAL: MAP(truth((bits)(X >= Y)));
    case EQUAL: MAP(truth((bits)(X == Y)));
    case NOT_EQUAL: MAP(truth((bits)(X != Y)));
    case WHERE: MAP(choose((bits)(X != 0), Y, Z));
    case RINT: MAP(nearest_whole(X));
    case FLOOR: MAP(whole_below(X));
#if REAL_BYTES == 4
    case EXP: EACH_GANG(EACH(u, GANG) results[u] = X; exp_in_place(results, GANG, 0));
    case EXPM1: MAP(exp_minus_one(X));
    case LOG: MAP(logarithm(X));
    case LOG1P: MAP(log_of_one_plus(X));
    case TANH: MAP(hyperbolic_tangent(X));
    case ERF: MAP(error_function(X));
#else
    case EXP: EACH_ELEMENT(exp(x));
    case EXPM1: EACH_ELEMENT(expm1(x));
    case LOG: EACH_ELEMENT(log(x));
    case LOG1P: EACH_ELEMENT(log1p(x));
    case TANH: EACH_ELEMENT(tanh(x));
    case ERF: EACH_ELEMENT(erf(x));
#endif
    case LOG2: EACH_ELEMENT(LIBM(log2)(x));
    case LOG10: EACH_ELEMENT(LIBM(log10)(x));
    case CBRT: EACH_ELEMENT(LIBM(cbrt)(x));
    case SIN: EACH_ELEMENT(LIBM(sin)(x));
    case COS: EACH_ELEMENT(LIBM(cos)(x));
    case TAN: EACH_ELEMENT(LIBM(tan)(x));
    case ARCSIN: EACH_ELEMENT(LIBM(asin)(x));
    case ARCCOS: EACH_ELEMENT(LIBM(acos)(x));
    case ARCTAN: EACH_ELEMENT(LIBM(atan)(x));
    case SINH: EACH_ELEMENT(LIBM(sinh)(x));
    case COSH: EACH_ELEMENT(LIBM(cosh)(x));
    case ARCSINH: EACH_ELEMENT(LIBM(asinh)(x));
    case ARCCOSH: EACH_ELEMENT(LIBM(acosh)(x));
    case ARCTANH: EACH_ELEMENT(LIBM(atanh)(x));
    case ERFINV: EACH_ELEMENT(inverse_error_function(x));
    case GAMMALN: EACH_ELEMENT(log_gamma(x));
    case HYPOT: EACH_ELEMENT(LIBM(hypot)(x, y));
    case REMAINDER: EACH_ELEMENT(modulo(x, y));
    case POWER: raise_to(a, b, c, to, count); break;
    }
}

static int call_loop(const Program *program, const Step *step, Slot *slots, real *to,
                     int64_t count) {
    const real *operands[MOST_ARRAYS];
    for (int64_t i = 0; i < step->count; i++) {
        Slot *slot = slots + step->operands[i];
        if (!slot->advance) fill((real *)slot->at, *slot->at, BLOCK), slot->advance = STRIDE;
        operands[i] = slot->at;
    }
    return step->loop(count, operands, (const int64_t *)program + step->parameters, to);
}

static int run_task(void *closure, int64_t index) {
    const Job *job = closure;
    const Program *program = job->program;
    int64_t rank = program->rank, arrays = program->arrays;
    const int64_t *extents = program->rest, *strides = extents + rank;
    const Step *numbers = (const Step *)(strides + arrays * rank);
    const Step *steps = numbers + program->numbers, *last = steps + program->steps - 1;
    _Alignas(64) real buffers[program->slots][PITCH];
    Slot slots[program->slots];
    for (const Step *step = numbers; step < steps; step++) {
        double value = step->primitive == FIELD ? job->fields[step->field] : step->constant;
        slots[step->target] = uniform(buffers[step->target], value);
    }
    int64_t start = index * BLOCKS_PER_TASK * BLOCK;
    for (int64_t end = smaller(start + BLOCKS_PER_TASK * BLOCK, program->size); start < end;
         start += BLOCK) {
        int64_t count = smaller(BLOCK, end - start);
        int is_whole = count % STRIDE == 0;
        for (int64_t i = 0; i < arrays; i++) {
            const int64_t *own = strides + i * rank;
            slots[i] = own[0] < 0 /* it is not broadcast */
                           ? gather(job->arrays[i], 2, (int64_t[]){1, program->size},
                                    (int64_t[]){0, 1}, start, count, buffers[i])
                           : gather(job->arrays[i], rank, extents, own, start, count, buffers[i]);
        }
        for (const Step *step = steps; step <= last; step++) {
            real *to = step == last && is_whole ? job->out + start : buffers[step->target];
            const int64_t *operands = step->operands;
            if (step->primitive != CALL)
                apply(step->primitive, slots[operands[0]], slots[operands[1]], slots[operands[2]],
                      to, count);
            else if (call_loop(program, step, slots, to, count))
                return -1;
            slots[step->target] = (Slot){to, STRIDE};
        }
        if (!is_whole) memcpy(job->out + start, buffers[last->target], count * sizeof(real));
    }
    return OPH_OK;
}

static int run_blocks(Job job) {
    int64_t size = job.program->size, share = BLOCKS_PER_TASK * BLOCK;
    return oph_parallel_for(run_task, &job, (size + share - 1) / share, size * job.program->cost);
}
