/* Packed weights are (group, panel, tap, channel, filter). A panel has PANEL_WIDTH filters, but for
 * a group's last, which has whole vectors. One more float is 0, unless a weight is not finite. */
#include "../../common/transpose.h"

/* `channels` are summed over and `filters` come out, each counted within one group. */
typedef struct {
    int64_t groups, channels, filters, taps;
} Layer;

OPH_INLINE int64_t panel_count(const Layer *l) { return ceil_div(l->filters, PANEL_WIDTH); }

OPH_INLINE int64_t packed_size(const Layer *l) {
    return l->groups * whole_vectors(l->filters) * l->taps * l->channels;
}

/* `panel` counts through all groups. */
typedef struct {
    int64_t group, first, columns, width, offset;
} Panel;

OPH_INLINE Panel panel_at(const Layer *l, int64_t panel) {
    int64_t group = panel / panel_count(l), first = panel % panel_count(l) * PANEL_WIDTH;
    int64_t columns = smaller(PANEL_WIDTH, l->filters - first);
    int64_t offset = (group * whole_vectors(l->filters) + first) * l->taps * l->channels;
    return (Panel){group, first, columns, whole_vectors(columns), offset};
}

enum { MOST_TAPS = 343 }; /* as in layer.py */

typedef struct {
    const Layer *layer;
    const int64_t *slots;
    const float *weight;
    float *packed;
    bool is_transposed;
} Packing;

static int pack_panel(void *closure, int64_t index) {
    const Packing *job = closure;
    const Layer *l = job->layer;
    Panel p = panel_at(l, index);
    int64_t taps = l->taps, channels = l->channels;
    /* The source is (filter, channel, tap), or transposed (channel, filter, tap). */
    int64_t filter_step = job->is_transposed ? taps : channels * taps;
    int64_t channel_step = job->is_transposed ? l->filters * taps : taps;
    int64_t run = job->is_transposed ? 1 : larger(128 / taps / 4 * 4, 1);
    const float *weight = job->weight + p.group * l->filters * channels * taps;
    _Alignas(64) float turned[MOST_TAPS * WIDTH];
    mask faults = {0};
    for (int64_t first = 0; first < channels; first += run)
        for (int64_t j = 0; j < p.columns; j += WIDTH) {
            int64_t count = smaller(run, channels - first), lanes = smaller(WIDTH, p.columns - j);
            const float *from = weight + (p.first + j) * filter_step + first * channel_step;
            if (job->is_transposed)
                for (int64_t i = 0; i < lanes * taps; i += LINE_FLOATS)
                    __builtin_prefetch(from + 4 * channel_step + i);
            if (lanes < WIDTH) memset(turned, 0, count * taps * sizeof(vec));
            if (filter_step == 1) store(turned, load_lanes(from, lanes));
            else transpose_float(from, filter_step, turned, WIDTH, lanes, count * taps);
            for (int64_t tap = 0; tap < taps; tap++) {
                float *to = job->packed + p.offset + (job->slots[tap] * channels + first) * p.width;
                for (int64_t c = 0; c < count; c++) {
                    vec v = load(turned + (c * taps + tap) * WIDTH);
                    store(to + c * p.width + j, v);
                    faults |= (mask)(v - v);
                }
            }
        }
    if (vector_sum_f32((vec)faults) != 0) job->packed[packed_size(l)] = NAN;
    return OPH_OK;
}

/* Write or add `rows` rows of `columns` sums, PANEL_WIDTH apart, as the columns of `to`. */
static void store_turned(const float *sums, int64_t rows, int64_t columns, float *to,
                         int64_t to_step, bool accumulates) {
    if (!accumulates) return transpose_float(sums, PANEL_WIDTH, to, to_step, rows, columns);
    enum { RUN = 64 };
    float turned[PANEL_WIDTH * RUN];
    for (int64_t first = 0; first < rows; first += RUN) {
        int64_t count = smaller(RUN, rows - first);
        transpose_float(sums + first * PANEL_WIDTH, PANEL_WIDTH, turned, RUN, count, columns);
        for (int64_t j = 0; j < columns; j++)
            for (int64_t i = 0; i < count; i++) to[j * to_step + first + i] += turned[j * RUN + i];
    }
}
