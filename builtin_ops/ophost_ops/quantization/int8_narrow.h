/* From a vector of int32 sums to 8-bit levels, rounding exactly as quantize.c does. */
#ifndef INT8_NARROW_H
#define INT8_NARROW_H

#include "int8_tile.h"

typedef OPH_VECTOR(float) floats;

/* One requantization. Its scale and limits are in half levels. */
typedef struct {
    float scale, low, high;
} Narrowing;

OPH_INLINE floats clamp(floats x, float low, float high) {
#if defined(X86)
    return X86(min_ps)(X86(max_ps)(x, X86(set1_ps)(low)), X86(set1_ps)(high));
#elif defined(__aarch64__)
    return (floats)vminq_f32(vmaxq_f32((float32x4_t)x, vdupq_n_f32(low)), vdupq_n_f32(high));
#else
    for (int i = 0; i < LANES; i++) x[i] = x[i] < low ? low : x[i] > high ? high : x[i];
    return x;
#endif
}

OPH_INLINE signed_words narrow(signed_words sums, Narrowing how) {
    const floats x = __builtin_convertvector(sums, floats) * how.scale;
    const signed_words h = __builtin_convertvector(clamp(x, how.low, how.high), signed_words);
    return (h + 1 + (h >> 31)) >> 1; /* halves go away from zero */
}

/* The low byte of each of the first `count` lanes. */
OPH_INLINE void store_bytes(uint8_t *out, signed_words levels, int64_t count) {
#if defined(__AVX512F__)
    const __m128i bytes = _mm512_cvtepi32_epi8((native)levels);
#elif defined(__AVX2__)
    const native quads = _mm256_shuffle_epi8((native)levels, _mm256_set1_epi32(0x0c080400));
    const __m128i bytes =
        _mm_unpacklo_epi32(_mm256_castsi256_si128(quads), _mm256_extracti128_si256(quads, 1));
#elif defined(__aarch64__)
    const int16x4_t shorts = vmovn_s32((int32x4_t)levels);
    const int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
#else
    uint8_t bytes[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) bytes[i] = (uint8_t)levels[i];
#endif
    if (count >= LANES) memcpy(out, &bytes, LANES);
    else memcpy(out, &bytes, count);
}

/* `count` bytes, at most LANES, as levels. `flip` is 128 for int8, and 0 for uint8. */
OPH_INLINE signed_words load_levels(const uint8_t *bytes, int64_t count, int flip) {
    if (count >= LANES) return ((signed_words)load_bytes(bytes, 1) ^ flip) - flip;
    uint8_t few[LANES] = {0};
    memcpy(few, bytes, count);
    return ((signed_words)load_bytes(few, 1) ^ flip) - flip;
}

#endif
