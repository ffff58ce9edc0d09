/* The register tile that the 8-bit products are made of, and the packing of its operands. */
#ifndef INT8_TILE_H
#define INT8_TILE_H

#include <stdbool.h>
#include <string.h>

#include "../common/loops.h"
#include "int8_step.h"

enum {
    LANES = OPH_VECTOR_BYTES / 4,
    VECTOR_OPERANDS = LANES * DEPTH,
    TILE_WIDTH = TILE_VECTORS * LANES,
    LINE_WORDS = 16,
};

#if DEPTH == 4
typedef int8_t __attribute__((may_alias)) operand;
#else
typedef int16_t __attribute__((may_alias)) operand;
#endif

/* Room for `count` words: an odd number of cache lines, so that rows fall in different sets. */
OPH_INLINE int64_t spread(int64_t count) { return (ceil_div(count, LINE_WORDS) | 1) * LINE_WORDS; }

/* The first cache line of a scratch buffer, which must have LINE_WORDS to spare. */
OPH_INLINE uint32_t *line_aligned(uint32_t *scratch) {
    return scratch + (-(uintptr_t)scratch / 4) % LINE_WORDS;
}

/* The low byte of lane i is bytes[i * step]. Reads LANES * step bytes. */
OPH_INLINE words load_bytes(const uint8_t *bytes, int64_t step) {
#if defined(__AVX512F__)
    if (step == 1) return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)bytes));
    if (step == 2) return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)bytes));
#elif defined(__AVX2__)
    if (step == 1) return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)bytes));
    if (step == 2) return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)bytes));
#elif defined(__aarch64__)
    if (step == 1) {
        uint32_t four;
        memcpy(&four, bytes, 4);
        return (words)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
    }
#endif
    words lanes = {0};
    UNROLLED for (int i = 0; i < LANES; i++) lanes[i] = bytes[i * step];
    return lanes;
}

/* A byte becomes the operand (byte ^ flip) + shift. */
typedef struct {
    int flip, shift;
} Coding;

OPH_INLINE Coding coding_of(bool is_signed, int offset) {
    return is_signed ? (Coding){128, offset - 128} : (Coding){0, offset};
}

/* `count` bytes as operands, then zeros up to `padded`. */
OPH_INLINE void pack_row(operand *restrict out, const uint8_t *restrict bytes, int64_t count,
                         int64_t padded, Coding coding) {
    for (int64_t i = 0; i < count; i++) out[i] = (operand)((bytes[i] ^ coding.flip) + coding.shift);
    for (int64_t i = count; i < padded; i++) out[i] = 0;
}

/* The next VECTOR_OPERANDS weights as operands. */
OPH_INLINE words load_weights(const int8_t *weights) {
    words packed;
#if DEPTH == 4
    memcpy(&packed, weights, sizeof packed);
#elif defined(__AVX512F__)
    packed = (words)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)weights));
#elif defined(__AVX2__)
    packed = (words)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)weights));
#elif defined(__aarch64__)
    packed = (words)vmovl_s8(vld1_s8(weights));
#else
    int8_t bytes __attribute__((vector_size(VECTOR_OPERANDS)));
    memcpy(&bytes, weights, sizeof bytes);
    packed = (words)__builtin_convertvector(bytes, halves);
#endif
    return packed;
}

/* `count` weights as operands, then zeros up to `padded`. */
OPH_INLINE void pack_weights(operand *out, const int8_t *weights, int64_t count, int64_t padded) {
    int64_t i = 0;
    for (; i + VECTOR_OPERANDS <= count; i += VECTOR_OPERANDS)
        *(words *)(out + i) = load_weights(weights + i);
    for (; i < padded; i++) out[i] = i < count ? weights[i] : 0;
}

/* The sum of `depth` weights. Their products with the data gain DATA_OFFSET times this. */
OPH_INLINE uint32_t total_of(const int8_t *weights, int64_t depth) {
    words sums = {0}, ones = sums + (DEPTH == 4 ? 0x01010101 : 0x00010001);
    uint32_t total = 0;
    int64_t i = 0;
    for (; i + VECTOR_OPERANDS <= depth; i += VECTOR_OPERANDS)
        sums = multiply_add(sums, ones, load_weights(weights + i));
    for (; i < depth; i++) total += (uint32_t)weights[i];
    for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    return total;
}

/* How one step reads a row of weights. */
typedef enum {
    ONE_WORD,      /* the same word for all lanes, which are different outputs */
    PACKED_VECTOR, /* a word for each lane: the lanes are parts of one output */
    PLAIN_VECTOR,  /* the same, from bytes that were not packed */
} Reading;

typedef words Tile[TILE_ROWS][TILE_VECTORS];

/* out[r][v] = the sum over `steps` (at least 1) of row r of the weights times vector v of the data.
 *
 * Rows of weights are `weight_pitch` bytes apart. Vector v of step s is at word
 * v * data_pitch + offsets[s] of the data; with no offsets, a step follows the last in memory.
 * `rows`, `vectors` and `reading` must be constants, so that the sums stay in registers. */
OPH_INLINE void multiply_tile(int rows, int vectors, Reading reading, const void *weights,
                              int64_t weight_pitch, const uint32_t *data, int64_t data_pitch,
                              const int64_t *offsets, int64_t steps, Tile out) {
    const int weight_step = reading == ONE_WORD        ? 4
                            : reading == PACKED_VECTOR ? OPH_VECTOR_BYTES
                                                       : VECTOR_OPERANDS;
    const int data_step = reading == ONE_WORD ? TILE_WIDTH : LANES;
    Tile sums;
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = (words){0};
    if (steps < 1) __builtin_unreachable();
    _Pragma("GCC unroll 2") for (int64_t s = 0; s < steps; s++) {
        const uint32_t *column = data + (offsets ? offsets[s] : s * data_step);
        words x[TILE_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) x[v] = *(const words *)(column + v * data_pitch);
        UNROLLED for (int r = 0; r < rows; r++) {
            const int8_t *at = (const int8_t *)weights + r * weight_pitch + s * weight_step;
            words w = {0};
            if (reading == ONE_WORD) w += *(const uint32_t *)at;
            else if (reading == PACKED_VECTOR) w = *(const words *)at;
            else w = load_weights(at);
            LOAD_HERE(w);
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[r][v] = multiply_add(sums[r][v], x[v], w);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) out[r][v] = sums[r][v];
}

#endif
