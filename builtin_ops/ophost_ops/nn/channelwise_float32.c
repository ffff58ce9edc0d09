/* Batch normalisation and sums by channel in float32. See batch_norm.h. */
#define REAL_BYTES 4
#include "batch_norm.h"

OPH_EXPORT int channel_sums(const int64_t *tiling, const float *x, float *out) {
    return run_channel_sums((const Tiling *)tiling, x, out);
}

OPH_EXPORT int measure(const int64_t *tiling, const float *x, double *statistics) {
    return run_measure((const Tiling *)tiling, x, statistics);
}

OPH_EXPORT int normalise(const int64_t *tiling, const float *x, const float *gamma,
                         const float *beta, float *mean, float *variance, double *statistics,
                         float *out, int is_measured, double momentum, double eps) {
    return run_normalise((const Tiling *)tiling, x, gamma, beta, mean, variance, statistics, out,
                         is_measured, momentum, eps);
}

OPH_EXPORT int parameter_gradients(const int64_t *tiling, const float *x, const float *g,
                                   const double *statistics, double *sums, float *d_gamma,
                                   float *d_beta, int is_gamma_fixed, double eps) {
    return run_parameter_gradients((const Tiling *)tiling, x, g, statistics, sums, d_gamma, d_beta,
                                   is_gamma_fixed, eps);
}

OPH_EXPORT int data_gradient(const int64_t *tiling, const float *x, const float *g,
                             const float *gamma, const double *statistics, const double *sums,
                             const double *d_statistics, float *out, int64_t count, double eps) {
    return run_data_gradient((const Tiling *)tiling, x, g, gamma, statistics, sums, d_statistics,
                             out, count, eps);
}
