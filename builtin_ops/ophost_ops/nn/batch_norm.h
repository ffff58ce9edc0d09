/* The steps of batch_norm.py. `statistics` has a row of the channels' means and one of their
 * variances. A `gamma` that is NULL stands for ones. */
#include "channelwise.h"

typedef struct {
    int64_t channels;
    const double *statistics;
    const real *gamma, *beta;
    double eps;
    const double *sums, *d_statistics;
    int64_t count;
} Layer;

OPH_INLINE double spread_of(const Layer *l, int64_t c) {
    return l->statistics[l->channels + c] + l->eps;
}

OPH_INLINE double gain_of(const Layer *l, int64_t c) {
    return (l->gamma ? l->gamma[c] : 1) / sqrt(spread_of(l, c));
}

static Terms output_terms(const void *layer, int64_t c) {
    const Layer *l = layer;
    return (Terms){l->statistics[c], gain_of(l, c), l->beta[c], 0};
}

static Terms fixed_gradient_terms(const void *layer, int64_t c) {
    return (Terms){0, gain_of(layer, c), 0, 0};
}

static Terms batch_gradient_terms(const void *layer, int64_t c) {
    const Layer *l = layer;
    double gain = gain_of(l, c), d_mean = 0, d_variance = 0;
    if (l->d_statistics) d_mean = l->d_statistics[c], d_variance = l->d_statistics[l->channels + c];
    double slope = 2 * d_variance - gain * l->sums[l->channels + c] / spread_of(l, c);
    double shift = d_mean - gain * l->sums[c];
    return (Terms){l->statistics[c], slope / l->count, shift / l->count, gain};
}

/* The mean and the biased variance of each channel of a batch that is not empty. */
static int run_measure(const Tiling *t, const real *x, double *statistics) {
    int64_t channels = t->channels, count = t->size / channels;
    double *centres = malloc(channels * sizeof(double));
    if (!centres) return OPH_NO_MEMORY;
    /* Deviations from one of the values: a large mean would cancel out of plain sums of squares. */
    for (int64_t c = 0; c < channels; c++) centres[c] = x[c * t->inner];
    int status = sum_channels(t, DEVIATIONS, x, NULL, centres, statistics);
    for (int64_t c = 0; c < channels; c++) {
        double offset = statistics[c] / count;
        double variance = statistics[channels + c] / count - offset * offset;
        statistics[c] = centres[c] + offset;
        statistics[channels + c] = variance < 0 ? 0 : variance;
    }
    free(centres);
    return status;
}

/* The moving averages move towards measured statistics. Otherwise they become the statistics. */
static int run_normalise(const Tiling *t, const real *x, const real *gamma, const real *beta,
                         real *mean, real *variance, double *statistics, real *out,
                         int is_measured, double momentum, double eps) {
    double *means = statistics, *variances = statistics + t->channels;
    for (int64_t c = 0; c < t->channels; c++) {
        if (is_measured) {
            mean[c] = momentum * mean[c] + (1 - momentum) * means[c];
            variance[c] = momentum * variance[c] + (1 - momentum) * variances[c];
        } else {
            means[c] = mean[c], variances[c] = variance[c];
        }
    }
    Layer layer = {t->channels, statistics, gamma, beta, eps};
    return map_channels(t, x, NULL, out, output_terms, &layer);
}

/* `sums` gets each channel's sums of `g` and of `g * (x - mean)`. */
static int run_parameter_gradients(const Tiling *t, const real *x, const real *g,
                                   const double *statistics, double *sums, real *d_gamma,
                                   real *d_beta, int is_gamma_fixed, double eps) {
    int status = sum_channels(t, GRADIENTS, x, g, statistics, sums);
    Layer layer = {t->channels, statistics, .eps = eps};
    for (int64_t c = 0; c < t->channels; c++) {
        d_gamma[c] = is_gamma_fixed ? 0 : sums[t->channels + c] / sqrt(spread_of(&layer, c));
        d_beta[c] = sums[c];
    }
    return status;
}

/* `sums` is NULL if the statistics are not the batch's. Otherwise it is over `count` values, and
 * `d_statistics`, unless NULL, is what reaches the statistics as outputs. */
static int run_data_gradient(const Tiling *t, const real *x, const real *g, const real *gamma,
                             const double *statistics, const double *sums,
                             const double *d_statistics, real *out, int64_t count, double eps) {
    Layer layer = {t->channels, statistics, gamma, NULL, eps, sums, d_statistics, count};
    return sums ? map_channels(t, x, g, out, batch_gradient_terms, &layer)
                : map_channels(t, g, NULL, out, fixed_gradient_terms, &layer);
}

static int run_channel_sums(const Tiling *t, const real *x, real *out) {
    double *sums = malloc((2 * t->channels + 1) * sizeof(double));
    if (!sums) return OPH_NO_MEMORY;
    int status = sum_channels(t, VALUES, x, NULL, NULL, sums);
    for (int64_t c = 0; c < t->channels; c++) out[c] = sums[c];
    free(sums);
    return status;
}
