/* The packed copy of a convolution's input, and the way from its positions back to the output.
 * `packed_layout.py` describes the layout. */
#ifndef INT8_IMAGE_H
#define INT8_IMAGE_H

#include "int8_tile.h"

/* The table that `PackedLayout.table` makes. `channels` and `filters` are those of one group. */
typedef struct {
    int64_t images, groups, channels, filters, taps, planes, positions;
    int64_t extents[3], stride[3], grid[3], out[3];
    int64_t lists[]; /* each tap's offset, then the three coordinates of each plane's first cell */
} Layout;

/* A slab holds all planes of the DEPTH channels that share words. */
OPH_INLINE int64_t slab_count(const Layout *layout) { return ceil_div(layout->channels, DEPTH); }
OPH_INLINE int64_t volume(const int64_t extents[3]) { return extents[0] * extents[1] * extents[2]; }

/* The last tile reads past the cells, and the last row's packing writes past them. */
OPH_INLINE int64_t slab_pitch(const Layout *layout) {
    return spread(layout->planes * volume(layout->grid) + TILE_WIDTH);
}

/* Some channels of an array, of which the first DEPTH are packed. */
typedef struct {
    const uint8_t *bytes;
    int64_t channels, pitch;
    int64_t readable; /* from `bytes` to the array's end */
    Coding coding;
} Source;

/* Word i of `out` takes byte first + i * step of each channel, and zeros for those that are
 * missing. Up to LANES - 1 words after the `count` may be overwritten. */
OPH_INLINE void interleave(uint32_t *out, Source source, int64_t first, int64_t step,
                           int64_t count) {
    enum { BITS = 32 / DEPTH, MASK = (1 << BITS) - 1 };
    const int64_t channels = smaller(DEPTH, source.channels);
    const int64_t room = source.readable - (channels - 1) * source.pitch - first;
    const uint32_t flip = source.coding.flip, shift = source.coding.shift;
    const uint8_t *bytes = source.bytes + first;
    int64_t i = 0;
    for (; i < count && (i + LANES) * step <= room; i += LANES) {
        words packed = {0};
        UNROLLED for (int c = 0; c < DEPTH; c++) {
            if (c >= channels) break;
            words lanes = load_bytes(bytes + c * source.pitch + i * step, step) & 255;
            packed |= (((lanes ^ flip) + shift) & MASK) << (c * BITS);
        }
        *(words *)(out + i) = packed;
    }
    for (; i < count; i++) {
        out[i] = 0;
        for (int c = 0; c < channels; c++)
            out[i] |= (((bytes[c * source.pitch + i * step] ^ flip) + shift) & MASK) << (c * BITS);
    }
}

/* Up to LANES - 1 words after the `count` may be overwritten. */
OPH_INLINE void fill(uint32_t *out, uint32_t word, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) *(words *)(out + i) = (words){0} + word;
}

/* Rows are written in order, so each mends what the one before overwrote. */
static void pack_slab(const Layout *layout, Source source, int offset, uint32_t *slab) {
    const int64_t *extents = layout->extents, *stride = layout->stride, *grid = layout->grid;
    const int64_t width = grid[2], step = stride[2];
    const uint32_t zero = (uint8_t)offset * 0x01010101u;
    uint32_t *row = slab;
    for (int64_t plane = 0; plane < layout->planes; plane++) {
        const int64_t *origin = layout->lists + layout->taps + 3 * plane;
        const int64_t begin = smaller(width, ceil_div(larger(0, -origin[2]), step));
        const int64_t end = smaller(width, ceil_div(larger(0, extents[2] - origin[2]), step));
        for (int64_t i = 0, z = origin[0]; i < grid[0]; i++, z += stride[0]) {
            for (int64_t j = 0, y = origin[1]; j < grid[1]; j++, y += stride[1], row += width) {
                if (z < 0 || z >= extents[0] || y < 0 || y >= extents[1] || begin >= end) {
                    fill(row, zero, width);
                    continue;
                }
                const int64_t first = (z * extents[1] + y) * extents[2] + origin[2] + begin * step;
                fill(row, zero, begin);
                if (step == 1) interleave(row + begin, source, first, 1, end - begin);
                else if (step == 2) interleave(row + begin, source, first, 2, end - begin);
                else interleave(row + begin, source, first, step, end - begin);
                fill(row + end, zero, width - end);
            }
        }
    }
    fill(row, zero, TILE_WIDTH);
}

/* Neighbouring sums of a tile that are neighbours in the output too. */
typedef struct {
    int64_t from, to, count;
} Run;

/* Where the tile at `position` goes in one plane of the output. Returns the number of runs.
 * A position stands for `block` x `block` outputs, whose rows lie block * TILE_WIDTH apart in the
 * tile. `runs` needs room for block * TILE_WIDTH. */
OPH_INLINE int find_runs(const Layout *layout, int64_t position, int block, Run *runs) {
    const int64_t *grid = layout->grid, *out = layout->out;
    int64_t x = position % grid[2], y = position / grid[2] % grid[1];
    int64_t z = position / grid[2] / grid[1];
    int found = 0;
    for (int64_t lane = 0; lane < TILE_WIDTH && z < out[0]; lane += grid[2] - x, x = 0) {
        const int64_t count = smaller((TILE_WIDTH - lane) * block, out[2] - x * block);
        for (int i = 0; i < block && y * block + i < out[1] && count > 0; i++) {
            Run run = {(i * TILE_WIDTH + lane) * block,
                       (z * out[1] + y * block + i) * out[2] + x * block, count};
            Run *last = runs + larger(found - 1, 0);
            if (found && last->from + last->count == run.from && last->to + last->count == run.to)
                last->count += count;
            else runs[found++] = run;
        }
        if (++y == grid[1]) y = 0, z++;
    }
    return found;
}

/* out = start + sums, along each run. A run's last piece overlaps the one before it. */
OPH_INLINE void store_runs(uint32_t *out, const words *sums, uint32_t start, const Run *runs,
                           int found) {
    typedef uint32_t quad __attribute__((vector_size(16), aligned(4), may_alias));
    for (const Run *run = runs; run < runs + found; run++) {
        const uint32_t *from = (const uint32_t *)sums + run->from;
        uint32_t *to = out + run->to;
        const int64_t count = run->count;
        if (count >= LANES) {
            for (int64_t i = 0; i < count - LANES; i += LANES)
                *(words *)(to + i) = *(const words *)(from + i) + start;
            *(words *)(to + count - LANES) = *(const words *)(from + count - LANES) + start;
        } else if (count >= 4) {
            for (int64_t i = 0; i < count - 4; i += 4)
                *(quad *)(to + i) = *(const quad *)(from + i) + start;
            *(quad *)(to + count - 4) = *(const quad *)(from + count - 4) + start;
        } else {
            UNROLLED for (int i = 0; i < 3; i++)
                if (i < count) to[i] = from[i] + start;
        }
    }
}

#endif
