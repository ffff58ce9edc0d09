/* Uniform and normal float32 numbers, in blocks that threads fill in any order.
 * out: `count` contiguous floats. Each block has LANES xoshiro128++ streams side by side, seeded
 * from the key and the block's number, so the bits depend on neither threads nor vector width. */
#include <math.h>
#include <string.h>

#include "ophost.h"

enum { BLOCK = 4096, LANES = 16, WIDTH = OPH_VECTOR_BYTES / sizeof(uint32_t) };

typedef OPH_VECTOR(uint32_t) Words;
typedef struct { float *out; int64_t count; uint64_t key; float shift, scale, most; } Job;

/* The output of SplitMix64 at this position. */
OPH_INLINE uint64_t scrambled(uint64_t key, uint64_t position) {
    uint64_t z = key + position * 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
}

/* Writes `count` words, rounded up to whole rows of LANES. */
OPH_INLINE void draw_bits(uint32_t *bits, int count, uint64_t key, int64_t block) {
    uint32_t state[4][LANES];
    for (int half = 0; half < 2; half++)
        for (int lane = 0; lane < LANES; lane++) {
            uint64_t z = scrambled(key, (2 * (uint64_t)block + half) * LANES + lane);
            state[2 * half][lane] = (uint32_t)z, state[2 * half + 1][lane] = z >> 32;
        }
    for (int lane = 0; lane < LANES; lane += WIDTH) {
        Words a = *(Words *)&state[0][lane], b = *(Words *)&state[1][lane];
        Words c = *(Words *)&state[2][lane], d = *(Words *)&state[3][lane];
        for (int row = 0; row < count; row += LANES) {
            Words sum = a + d, shifted = b << 9;
            *(Words *)&bits[row + lane] = (sum << 7 | sum >> 25) + a;
            c ^= a, d ^= b, b ^= c, a ^= d, c ^= shifted;
            d = d << 11 | d >> 21;
        }
    }
}

OPH_INLINE int length_of(const Job *job, int64_t block) {
    return job->count - block * BLOCK < BLOCK ? job->count - block * BLOCK : BLOCK;
}

OPH_INLINE uint32_t to_bits(float value) { return (union { float f; uint32_t u; }){.f = value}.u; }
OPH_INLINE float from_bits(uint32_t bits) { return (union { float f; uint32_t u; }){.u = bits}.f; }

static int uniform_block(void *closure, int64_t block) {
    const Job job = *(Job *)closure;
    const int count = length_of(&job, block);
    uint32_t bits[BLOCK];
    draw_bits(bits, count, job.key, block);
    float *out = job.out + block * BLOCK;
    for (int i = 0; i < count; i++) {
        float value = job.shift + job.scale * ((int32_t)(bits[i] >> 8) * 0x1p-24f);
        out[i] = value < job.most ? value : job.most;
    }
    return OPH_OK;
}

/* sqrt(-2 log u), for the u in (0, 1] that the bits stand for. It is at most 6.7. */
OPH_INLINE float radius_of(uint32_t bits) {
    const uint32_t root_half = 0x3f3504f3;
    const uint32_t offset = to_bits(((int32_t)(bits >> 1) + 0.5f) * 0x1p-31f) - root_half;
    /* u is m 2^e with m near 1, and log m is 2 atanh s. */
    const float m = from_bits((offset & 0x7fffff) + root_half), e = (int32_t)offset >> 23;
    const float s = (m - 1) / (m + 1), q = s * s;
    const float atanh = s * (1 + q * (1.f / 3 + q * (1.f / 5 + q * (1.f / 7 + q * (1.f / 9)))));
    return sqrtf(-4 * atanh - 1.38629436f * e);
}

/* Box and Muller's method. The angle lies within 45 degrees of the x axis, where short series do;
 * two more bits mirror the point into the other quarters of the circle. */
static int normal_block(void *closure, int64_t block) {
    const Job job = *(Job *)closure;
    const int count = length_of(&job, block), pairs = (count + 2 * LANES - 1) / (2 * LANES) * LANES;
    uint32_t bits[BLOCK];
    float spare[BLOCK], *out = job.out + block * BLOCK;
    draw_bits(bits, 2 * pairs, job.key, block);
    float *restrict first = count == 2 * pairs ? out : spare, *restrict second = first + pairs;
    for (int i = 0; i < pairs; i++) {
        const uint32_t turn = bits[pairs + i];
        const float radius = job.scale * from_bits(to_bits(radius_of(bits[i])) ^ turn << 31);
        const float t = (int32_t)(turn | 3) * (0.785398163f * 0x1p-31f), q = t * t;
        const float tail = 1.f / 120 + q * (-1.f / 5040 + q * (1.f / 362880));
        const float sine = t + t * q * (-1.f / 6 + q * tail);
        const float cosine = 1 + q * (-.5f + q * (1.f / 24 + q * (-1.f / 720 + q * (1.f / 40320))));
        const uint32_t swap = (to_bits(sine) ^ to_bits(cosine)) & -(turn >> 1 & 1);
        first[i] = job.shift + radius * from_bits(to_bits(cosine) ^ swap);
        second[i] = job.shift + radius * from_bits(to_bits(sine) ^ swap);
    }
    if (count != 2 * pairs) memcpy(out, spare, count * sizeof(float));
    return OPH_OK;
}

/* From `low` up to but never at `high`, unless they are equal. */
OPH_EXPORT int uniform(float *out, int64_t count, uint64_t key, float low, float high) {
    Job job = {out, count, key, low, high - low, nextafterf(high, low)};
    return oph_parallel_for(uniform_block, &job, (count + BLOCK - 1) / BLOCK, count);
}

OPH_EXPORT int normal(float *out, int64_t count, uint64_t key, float mean, float deviation) {
    Job job = {out, count, key, mean, deviation, 0};
    return oph_parallel_for(normal_block, &job, (count + BLOCK - 1) / BLOCK, 2 * count);
}
