/* Conversions of contiguous arrays to and from float32, with the results of NumPy's on x86-64. */
#include <math.h>
#include <string.h>

#include "ophost.h"

enum { SHARE = 8192 };

/* In the order of `_CASTS` in move.py. */
enum { FLOAT16, FLOAT64, UINT8, INT8, INT32, INT64 };

typedef struct { const void *from; void *to; int64_t size; int other, is_to_float; } Job;

OPH_INLINE uint32_t bits_of(float x) { return (union { float f; uint32_t u; }){.f = x}.u; }
OPH_INLINE float float_of(uint32_t x) { return (union { float f; uint32_t u; }){.u = x}.f; }

/* Not a branch, with which the compiler would leave the loop scalar. */
OPH_INLINE uint32_t pick(int holds, uint32_t then, uint32_t otherwise) {
    return otherwise ^ ((then ^ otherwise) & -(uint32_t)holds);
}

OPH_INLINE float widened(uint16_t half) {
    int32_t size = half & 0x7FFF;
    uint32_t normal = (size << 13) + pick(size >= 0x7C00, 224 << 23, 112 << 23);
    return float_of(pick(size < 0x400, bits_of(size * 0x1p-24f), normal) | (half & 0x8000u) << 16);
}

/* To the nearest, and to the even one at a tie. */
OPH_INLINE uint16_t narrowed(float x) {
    int32_t size = bits_of(x) & 0x7FFFFFFF;
    uint32_t normal = ((uint32_t)size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    /* Above 0.5, floats are 2**-24 apart. */
    uint32_t tiny = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    uint32_t huge = pick(size > 0x7F800000, 0x7E00, 0x7C00);
    uint32_t result = pick(size >= 143 << 23, huge, pick(size < 113 << 23, tiny, normal));
    return result | (bits_of(x) >> 16 & 0x8000);
}

/* C leaves the conversion of NaN, and of what is out of range, undefined. */
OPH_INLINE int32_t to_int32(float x) {
    return float_of(pick(fabsf(x) < 0x1p31f, bits_of(x), bits_of(-0x1p31f)));
}

OPH_INLINE int64_t to_int64(float x) { return fabsf(x) < 0x1p63f ? (int64_t)x : INT64_MIN; }

#define CONVERT(type, to_float, from_float)                                                  \
    if (job.is_to_float)                                                                     \
        for (int64_t i = first; i < end; i++)                                                \
            ((float *)job.to)[i] = to_float(((const type *)job.from)[i]);                    \
    else                                                                                     \
        for (int64_t i = first; i < end; i++)                                                \
            ((type *)job.to)[i] = from_float(((const float *)job.from)[i]);                  \
    break

static int cast_task(void *closure, int64_t index) {
    const Job job = *(Job *)closure;
    int64_t first = index * SHARE, end = first + SHARE < job.size ? first + SHARE : job.size;
    switch (job.other) {
    case FLOAT16: CONVERT(uint16_t, widened, narrowed);
    case FLOAT64: CONVERT(double, (float), (double));
    case UINT8: CONVERT(uint8_t, (float), to_int32);
    case INT8: CONVERT(int8_t, (float), to_int32);
    case INT32: CONVERT(int32_t, (float), to_int32);
    case INT64: CONVERT(int64_t, (float), to_int64);
    }
    return OPH_OK;
}

OPH_EXPORT int cast(const void *from, void *to, int64_t size, int other, int is_to_float) {
    return oph_parallel_for(cast_task, &(Job){from, to, size, other, is_to_float},
                            (size + SHARE - 1) / SHARE, size);
}
