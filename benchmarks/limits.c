/* The least that a row can cost: moving its bytes once, or doing its multiply-adds. */
#include <string.h>

#include "ophost.h"

typedef OPH_VECTOR(float) Vector;
enum { TASKS = 64, CHAINS = 12 };

typedef struct {
    const float *in;
    float *out;
    int64_t read, written; /* vectors in each task */
} Traffic;

static int move_task(void *closure, int64_t task) {
    const Traffic job = *(Traffic *)closure;
    const Vector *in = (const Vector *)job.in + task * job.read;
    Vector *out = (Vector *)job.out + task * (job.written + 1), a = {0}, b = {0}, c = {0}, d = {0};
    int64_t both = job.read < job.written ? job.read : job.written, i = 0;
    for (; i < both; i++) out[i] = in[i] + 1;
    for (; i + 4 <= job.read; i += 4) a += in[i], b += in[i + 1], c += in[i + 2], d += in[i + 3];
    for (i = both; i <= job.written; i++) out[i] = a + b + c + d;
    return OPH_OK;
}

/* `out` has room for TASKS vectors more than `written` bytes. */
OPH_EXPORT int move(const float *in, int64_t read, float *out, int64_t written) {
    Traffic job = {in, out, read / sizeof(Vector) / TASKS, written / sizeof(Vector) / TASKS};
    return oph_parallel_for(move_task, &job, TASKS, read + written);
}

static int multiply_task(void *steps, int64_t task) {
    Vector chains[CHAINS];
    for (int i = 0; i < CHAINS; i++) chains[i] = (Vector){0} + (float)(i + task);
    for (int64_t step = *(int64_t *)steps; step > 0; step--)
        for (int i = 0; i < CHAINS; i++) chains[i] = chains[i] * 0.999f + 0.5f;
    for (int i = 1; i < CHAINS; i++) chains[0] += chains[i];
    return chains[0][0] < 0; /* never, but the work must be used */
}

OPH_EXPORT int multiply_add(int64_t flops) {
    int64_t steps = flops / (2 * TASKS * CHAINS * (sizeof(Vector) / sizeof(float)));
    return oph_parallel_for(multiply_task, &steps, TASKS, flops);
}
