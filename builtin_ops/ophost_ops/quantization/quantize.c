/* Conversions to and from 8-bit levels. The compiler vectorises the plain loops.
 * Arrays are contiguous, do not overlap, and may be empty. */
#include <math.h>

#include "../common/loops.h"

#if OPH_VECTOR_BYTES == 32
#include <immintrin.h>
#endif

enum { BLOCK = 8192, MOST_SCANS = 64, SCAN_LANES = 2 * OPH_VECTOR_BYTES / 4 };

/* The order of `SOURCES` in levels.py. */
enum { FLOAT32, FLOAT64, INT32, INT8, UINT8 };

typedef struct {
    const void *data;
    void *out;
    int64_t count;
    int lowest, highest; /* level */
    double zero, scale; /* the value of level 0, and what the distance from it is multiplied by */
} Job;

typedef struct {
    const void *data;
    int64_t count, share;
    double lows[MOST_SCANS], highs[MOST_SCANS];
} Scan;

OPH_INLINE int for_each_block(oph_task task, Job job) {
    return oph_parallel_for(task, &job, (job.count + BLOCK - 1) / BLOCK, job.count);
}

/* Rounded up, so that a value exactly half way between two levels never falls short of it. */
OPH_INLINE float scale_as_float(double scale) {
    return (float)scale < scale ? nextafterf((float)scale, INFINITY) : (float)scale;
}

OPH_INLINE double scale_as_double(double scale) { return nextafter(scale, INFINITY); }

/* The loop of DEFINE_QUANTIZE in a third of the instructions that GCC finds for AVX2, which clamps
 * as it narrows. Returns how many elements it has done: it stops at a NaN or a far outlier. */
OPH_INLINE int64_t quantize_vectors(const void *data, int source, uint8_t *out, int64_t count,
                                    float zero, float scale, int is_signed, int8_t lowest) {
    int64_t done = 0;
#if OPH_VECTOR_BYTES == 32
    for (; done + 32 <= count; done += 32) {
        __m256i wide[4];
        for (int v = 0; v < 4; v++) {
            __m256 x = _mm256_loadu_ps((const float *)data + done + 8 * v);
            if (source == INT32) x = _mm256_cvtepi32_ps((__m256i)x);
            if (!is_signed) x -= zero;
            wide[v] = _mm256_cvttps_epi32(x * scale);
        }
        __m256i a = _mm256_packs_epi32(wide[0], wide[1]), b = _mm256_packs_epi32(wide[2], wide[3]);
        const __m256i lost = _mm256_set1_epi16(INT16_MIN); /* what a failed conversion leaves */
        if (_mm256_movemask_epi8(_mm256_cmpeq_epi16(_mm256_min_epi16(a, b), lost))) break;
        /* A rounded product with just over a half sends halves away from zero. */
        const __m256i half = _mm256_set1_epi16(16385);
        a = _mm256_mulhrs_epi16(a, half), b = _mm256_mulhrs_epi16(b, half);
        const __m256i bytes =
            is_signed ? _mm256_max_epi8(_mm256_packs_epi16(a, b), _mm256_set1_epi8(lowest))
                      : _mm256_packus_epi16(a, b);
        const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
        _mm256_storeu_si256((void *)(out + done), _mm256_permutevar8x32_epi32(bytes, order));
    }
#endif
    return done;
}

/* Values are truncated to half levels, from which rounding away from zero is exact and cheap. */
#define DEFINE_QUANTIZE(name, Element, Real, source)                                \
    static int name(void *closure, int64_t block) {                                 \
        const Job *job = closure;                                                   \
        const Element *restrict data = (const Element *)job->data + block * BLOCK;  \
        uint8_t *restrict out = (uint8_t *)job->out + block * BLOCK;                \
        const int64_t count = smaller(BLOCK, job->count - block * BLOCK);           \
        const Real zero = job->zero, scale = scale_as_##Real(2 * job->scale);       \
        const Real low = 2 * job->lowest, high = 2 * job->highest;                  \
        int64_t i = 0;                                                              \
        if (sizeof(Element) == 4 && low < 0)                                        \
            i = quantize_vectors(data, source, out, count, 0, scale, 1, low / 2);   \
        else if (sizeof(Element) == 4)                                              \
            i = quantize_vectors(data, source, out, count, zero, scale, 0, 0);      \
        for (; i < count; i++) {                                                    \
            Real x = ((Real)data[i] - zero) * scale;                                \
            x = x == x ? x : 0;                                                     \
            x = x > low ? x : low;                                                  \
            const int16_t halves = (int32_t)(x < high ? x : high);                  \
            out[i] = (int16_t)(halves + (halves > 0)) >> 1;                         \
        }                                                                           \
        return OPH_OK;                                                              \
    }

DEFINE_QUANTIZE(quantize_float32, float, float, FLOAT32)
DEFINE_QUANTIZE(quantize_float64, double, double, FLOAT64)
DEFINE_QUANTIZE(quantize_int32, int32_t, float, INT32)
DEFINE_QUANTIZE(quantize_int8, int8_t, float, INT8)
DEFINE_QUANTIZE(quantize_uint8, uint8_t, float, UINT8)

/* out = (data - zero) * scale, rounded, from `lowest` up. NaN gives 0.
 * A negative `lowest` means int8, whose `zero` is 0. */
OPH_EXPORT int quantize(const void *data, int source, void *out, int lowest, int64_t count,
                        double zero, double scale) {
    const oph_task tasks[] = {
        [FLOAT32] = quantize_float32, [FLOAT64] = quantize_float64, [INT32] = quantize_int32,
        [INT8] = quantize_int8, [UINT8] = quantize_uint8};
    const int highest = lowest < 0 ? INT8_MAX : UINT8_MAX;
    return for_each_block(tasks[source], (Job){data, out, count, lowest, highest, zero, scale});
}

/* x + x * 0 turns an infinity into NaN, which no comparison picks. */
#define DEFINE_SCAN(name, Element, LOWEST, HIGHEST)                                     \
    OPH_INLINE void name##_lanes(const Element *restrict data, int64_t count,           \
                                 Element *restrict lows, Element *restrict highs) {     \
        _Pragma("GCC unroll 1") for (int64_t i = 0; i < count; i++) {                   \
            const Element x = data[i] + data[i] * 0;                                    \
            lows[i] = x < lows[i] ? x : lows[i];                                        \
            highs[i] = x > highs[i] ? x : highs[i];                                     \
        }                                                                               \
    }                                                                                   \
    static int name(void *closure, int64_t index) {                                     \
        Scan *scan = closure;                                                           \
        const Element *data = scan->data;                                               \
        const int64_t end = smaller(scan->count, (index + 1) * scan->share);            \
        Element lows[SCAN_LANES], highs[SCAN_LANES], low = HIGHEST, high = LOWEST;      \
        for (int i = 0; i < SCAN_LANES; i++) lows[i] = low, highs[i] = high;            \
        int64_t at = smaller(end, index * scan->share);                                 \
        for (; at + SCAN_LANES <= end; at += SCAN_LANES)                                \
            name##_lanes(data + at, SCAN_LANES, lows, highs);                           \
        name##_lanes(data + at, end - at, lows, highs);                                 \
        for (int i = 0; i < SCAN_LANES; i++) {                                          \
            low = lows[i] < low ? lows[i] : low;                                        \
            high = highs[i] > high ? highs[i] : high;                                   \
        }                                                                               \
        scan->lows[index] = low, scan->highs[index] = high;                             \
        return OPH_OK;                                                                  \
    }

DEFINE_SCAN(scan_float32, float, -INFINITY, INFINITY)
DEFINE_SCAN(scan_float64, double, -INFINITY, INFINITY)
DEFINE_SCAN(scan_int32, int32_t, INT32_MIN, INT32_MAX)

/* out = the least and the greatest finite element, or zeros if there is none. */
OPH_EXPORT int find_range(const void *data, int source, int64_t count, double *out) {
    const oph_task tasks[] = {
        [FLOAT32] = scan_float32, [FLOAT64] = scan_float64, [INT32] = scan_int32};
    const int64_t scans = smaller(MOST_SCANS, count / BLOCK + 1);
    Scan scan;
    scan.data = data, scan.count = count;
    scan.share = (count / scans / SCAN_LANES + 1) * SCAN_LANES;
    const int status = oph_parallel_for(tasks[source], &scan, scans, count);
    double low = INFINITY, high = -INFINITY;
    for (int64_t i = 0; i < scans; i++)
        low = fmin(low, scan.lows[i]), high = fmax(high, scan.highs[i]);
    out[0] = low <= high ? low : 0, out[1] = low <= high ? high : 0;
    return status;
}

/* In double, so that the top level gives back the end of the range, however wide that is. */
static int dequantize_block(void *closure, int64_t block) {
    const Job *job = closure;
    const uint8_t *restrict data = (const uint8_t *)job->data + block * BLOCK;
    float *restrict out = (float *)job->out + block * BLOCK;
    const int64_t count = smaller(BLOCK, job->count - block * BLOCK);
    const double zero = job->zero, scale = job->scale;
    const int flip = -job->lowest; /* (byte ^ 128) - 128 extends the sign */
    if (zero == 0 && scale == 1)
        for (int64_t i = 0; i < count; i++) out[i] = (data[i] ^ flip) - flip;
    else
        for (int64_t i = 0; i < count; i++) out[i] = ((data[i] ^ flip) - flip) * scale + zero;
    return OPH_OK;
}

/* out = zero + data * scale. */
OPH_EXPORT int dequantize(const void *data, int is_signed, float *out, int64_t count, double zero,
                          double scale) {
    const Job job = {data, out, count, is_signed ? INT8_MIN : 0, .zero = zero, .scale = scale};
    return for_each_block(dequantize_block, job);
}

/* out = bias * scale, rounded, if all of that is within `limit`. Returns whether it is. */
OPH_EXPORT int64_t rescale_bias(const int8_t *restrict bias, int32_t *restrict out, int64_t count,
                                double scale, double limit) {
    uint8_t largest = 0;
    for (int64_t i = 0; i < count; i++) {
        const uint8_t magnitude = bias[i] < 0 ? -bias[i] : bias[i];
        largest = magnitude > largest ? magnitude : largest;
    }
    if (largest == 0) scale = 0; /* which may be infinite */
    if (!(largest * scale <= limit)) return 0;
    for (int64_t i = 0; i < count; i++) out[i] = bias[i] * scale + copysign(0.5, bias[i]);
    return 1;
}

typedef struct {
    const uint8_t *lhs, *rhs;
    int32_t *out;
    int64_t count;
    int32_t lhs_flip, rhs_flip, lhs_factor, rhs_factor;
} Sum;

static int add_block(void *closure, int64_t block) {
    const Sum sum = *(const Sum *)closure;
    int32_t *restrict out = sum.out;
    for (int64_t i = block * BLOCK; i < smaller((block + 1) * BLOCK, sum.count); i++) {
        const double x = (double)((sum.lhs[i] ^ sum.lhs_flip) - sum.lhs_flip) * sum.lhs_factor +
                         (double)((sum.rhs[i] ^ sum.rhs_flip) - sum.rhs_flip) * sum.rhs_factor;
        out[i] = x > -INT32_MAX ? x : -INT32_MAX; /* only a level of -128 reaches so far */
    }
    return OPH_OK;
}

/* out = lhs * lhs_factor + rhs * rhs_factor, which must fit at the top levels. */
OPH_EXPORT int add_levels(const void *lhs, int is_lhs_signed, int32_t lhs_factor, const void *rhs,
                          int is_rhs_signed, int32_t rhs_factor, int32_t *out, int64_t count) {
    Sum sum = {lhs, rhs, out, count,
               128 * is_lhs_signed, 128 * is_rhs_signed, lhs_factor, rhs_factor};
    return oph_parallel_for(add_block, &sum, (count + BLOCK - 1) / BLOCK, count);
}
