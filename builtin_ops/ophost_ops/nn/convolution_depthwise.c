/* Depthwise convolution plane by plane, on the grids that convolution_depthwise.py describes. */
#include <stdlib.h>

#include "../common/matmul.h"

enum { TALL = 7 }; /* rows of results at a time, for a square window */
enum { GANG = 8 }; /* vectors of results at a time. A grid's size is a multiple of 128 cells */

/* How to move a plane to or from a buffer: pixels `step` apart, to consecutive cells. */
typedef struct {
    int64_t pixel, cell, count;
} Run;

typedef struct {
    int64_t pixels, cells, step, run_count, runs_at;
} Side;

typedef struct {
    int64_t weight, cell;
} Tap;

/* The start of the table that Python passes as int64, in which each `_at` is an index. The taps of
 * result grid `g` are those from `bounds[g]` to `bounds[g + 1]`. */
typedef struct {
    Side source, result;
    int64_t channels, tap_count, grids, grid_size, taps_at, bounds_at;
    int64_t side, height, width, pitch; /* of a square window of unit steps, or else `side` is 0 */
} Route;

#define AT(route, type, index) ((const type *)((const int64_t *)(route) + (route)->index))

#define REAL float
#define REAL_BYTES 4
#define TYPED(name) name##_f32
#include "convolution_depthwise.h"
#undef REAL
#undef REAL_BYTES
#undef TYPED

#define REAL double
#define REAL_BYTES 8
#define TYPED(name) name##_f64
#include "convolution_depthwise.h"

/* `bias` may be null. */
OPH_EXPORT int filter_f32(const int64_t *route, int64_t planes, const float *in,
                          const float *weight, const float *bias, float *out) {
    return filter_all_f32((const Route *)route, planes, in, weight, bias, out);
}
OPH_EXPORT int filter_f64(const int64_t *route, int64_t planes, const double *in,
                          const double *weight, const double *bias, double *out) {
    return filter_all_f64((const Route *)route, planes, in, weight, bias, out);
}

/* The weight's gradient. The route is that from images to features. */
OPH_EXPORT int correlate_f32(const int64_t *route, int64_t planes, const float *images,
                             const float *features, float *weight) {
    return correlate_all_f32((const Route *)route, planes, images, features, weight);
}
OPH_EXPORT int correlate_f64(const int64_t *route, int64_t planes, const double *images,
                             const double *features, double *weight) {
    return correlate_all_f64((const Route *)route, planes, images, features, weight);
}
