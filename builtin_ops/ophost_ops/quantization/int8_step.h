/* All that the 8-bit products know of instruction sets: one exact multiply-accumulate step.
 *
 * A 32-bit word holds DEPTH operands: four bytes where the CPU can sum their products in 32 bits,
 * and otherwise two 16-bit numbers, because x86's older product of bytes saturates at 16 bits. */
#ifndef INT8_STEP_H
#define INT8_STEP_H

#include "ophost.h"

/* Unsigned, so that partial sums may wrap: only the final ones have to fit. */
typedef OPH_VECTOR(uint32_t) words;
typedef OPH_VECTOR(int32_t) signed_words;
typedef OPH_VECTOR(int16_t) halves;

#if defined(__AVX2__)
#include <immintrin.h>
#if OPH_VECTOR_BYTES == 64
#define X86(name) _mm512_##name
typedef __m512i native;
#else
#define X86(name) _mm256_##name
typedef __m256i native;
#endif
#elif defined(__SSE2__)
#include <emmintrin.h>
#define X86(name) _mm_##name
typedef __m128i native;
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

/* multiply_add(sums, data, weights) adds to each word the products of the operands in it.
 * DATA_OFFSET is added to the data, to bring them into the range that the step takes. */
#if defined(__AVX512VNNI__)
#define DEPTH 4
#define DATA_OFFSET(is_signed) ((is_signed) ? 128 : 0)
OPH_INLINE words multiply_add(words sums, words data, words weights) {
    return (words)X86(dpbusd_epi32)((native)sums, (native)data, (native)weights);
}
#elif defined(__ARM_FEATURE_DOTPROD)
#define DEPTH 4
#define DATA_OFFSET(is_signed) ((is_signed) ? 0 : -128)
OPH_INLINE words multiply_add(words sums, words data, words weights) {
    return (words)vdotq_s32((int32x4_t)sums, (int8x16_t)data, (int8x16_t)weights);
}
#else
#define DEPTH 2
#define DATA_OFFSET(is_signed) 0
OPH_INLINE words multiply_add(words sums, words data, words weights) {
#if defined(X86)
    return sums + (words)X86(madd_epi16)((native)data, (native)weights);
#else
    sums += (words)((signed_words)data >> 16) * (words)((signed_words)weights >> 16);
    data <<= 16, weights <<= 16;
    return sums + (words)((signed_words)data >> 16) * (words)((signed_words)weights >> 16);
#endif
}
#endif

/* The same step, with one word of data for all lanes. Up to 8 bytes are read. */
#if defined(__ARM_FEATURE_DOTPROD)
typedef int8x8_t shared_word; /* the instruction picks the word, which saves a broadcast */
OPH_INLINE shared_word load_shared(const int8_t *data) { return vld1_s8(data); }
OPH_INLINE words multiply_add_shared(words sums, shared_word data, words weights) {
    return (words)vdotq_lane_s32((int32x4_t)sums, (int8x16_t)weights, data, 0);
}
#else
typedef words shared_word;
OPH_INLINE shared_word load_shared(const int8_t *data) {
    uint32_t word;
    __builtin_memcpy(&word, data, 4);
    return (words){0} + word;
}
#define multiply_add_shared multiply_add
#endif

/* Without this GCC loads a vector anew for each product (x86), or loads so far ahead that the sums
 * spill from their registers (arm). */
#if defined(X86)
#define LOAD_HERE(vector) __asm__("" : "+v"(vector))
#elif defined(__aarch64__)
#define LOAD_HERE(vector) __asm__ volatile("" : "+w"(vector) : : "memory")
#else
#define LOAD_HERE(vector)
#endif

/* Without this GCC copies each sum to another register and back, round its step. */
#if defined(__AVX512VNNI__)
#define KEEP_IN_REGISTER(vector) LOAD_HERE(vector)
#else
#define KEEP_IN_REGISTER(vector)
#endif

/* A tile of sums takes three quarters of the vector registers. */
#define TILE_ROWS 6
#if defined(__AVX512F__) || defined(__aarch64__)
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 2
#endif

#endif
