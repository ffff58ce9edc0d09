/* Nearest-neighbour enlargement and its gradient. A small (batch, channels, height, width) array is
 * paired with as many channels of a large one, from the channel `first` on.
 * Both are contiguous floats or doubles, and do not overlap. */
#include <string.h>

#include "ophost.h"

enum { SHARE = 4096 /* elements of the large array for each task */ };

typedef struct {
    void *small, *large;
    int64_t rows, sample_rows, width, scale;  /* of the small array; rows count all its planes */
    int64_t large_sample_rows, first_row;     /* of the large one, in blocks of `scale` rows */
    enum { REPEAT, ADD, SUM_BLOCKS } action;
    int64_t share;
} Job;

/* As a constant, the usual scale vectorises. */
#define DEFINE_TASK(real)                                                                          \
    OPH_INLINE void real##_row(real *restrict small, real *restrict large, int64_t width,          \
                               int64_t scale, int action) {                                        \
        if (action == SUM_BLOCKS) memset(small, 0, width * sizeof(real));                          \
        for (int64_t line = 0; line < scale; line++, large += width * scale) {                     \
            if (action == SUM_BLOCKS)                                                              \
                for (int64_t i = 0; i < width; i++)                                                \
                    for (int64_t j = 0; j < scale; j++) small[i] += large[i * scale + j];          \
            else if (action == ADD)                                                                \
                for (int64_t i = 0; i < width; i++)                                                \
                    for (int64_t j = 0; j < scale; j++) large[i * scale + j] += small[i];          \
            else if (line && scale > 2)                                                            \
                memcpy(large, large - width * scale, width * scale * sizeof(real));                \
            else                                                                                   \
                for (int64_t i = 0; i < width; i++)                                                \
                    for (int64_t j = 0; j < scale; j++) large[i * scale + j] = small[i];           \
        }                                                                                          \
    }                                                                                              \
                                                                                                   \
    static int real##_task(void *closure, int64_t index) {                                         \
        const Job job = *(Job *)closure;                                                           \
        for (int64_t row = index * job.share; row < (index + 1) * job.share && row < job.rows;     \
             row++) {                                                                              \
            int64_t block = row / job.sample_rows * job.large_sample_rows + job.first_row +        \
                            row % job.sample_rows;                                                 \
            real *small = (real *)job.small + row * job.width;                                     \
            real *large = (real *)job.large + block * job.width * job.scale * job.scale;           \
            if (job.scale == 2) real##_row(small, large, job.width, 2, job.action);                \
            else real##_row(small, large, job.width, job.scale, job.action);                       \
        }                                                                                          \
        return OPH_OK;                                                                             \
    }

DEFINE_TASK(float)
DEFINE_TASK(double)

static int run(const void *small, const void *large, const int64_t *layout, int action) {
    int64_t bytes = layout[0], batch = layout[1], channels = layout[2], height = layout[3];
    int64_t width = layout[4], scale = layout[5], large_channels = layout[6], first = layout[7];
    int64_t rows = batch * channels * height, block = width * scale * scale;
    Job job = {(void *)small, (void *)large, rows, channels * height, width, scale,
               large_channels * height, first * height, action, SHARE / block + 1};
    return oph_parallel_for(bytes == sizeof(float) ? float_task : double_task, &job,
                            (rows + job.share - 1) / job.share, rows * block);
}

OPH_EXPORT int repeat(const void *small, void *large, const int64_t *layout, int adds) {
    return run(small, large, layout, adds ? ADD : REPEAT);
}

OPH_EXPORT int sum_blocks(const void *large, void *small, const int64_t *layout) {
    return run(small, large, layout, SUM_BLOCKS);
}
