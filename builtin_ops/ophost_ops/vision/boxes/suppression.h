/* Greedy non-maximum suppression, for box_nms, MultiBoxDetection and Proposal.
 *
 * Each candidate is tested against the boxes kept before it. Two boxes that overlap much have like
 * sizes, and centres close together. So kept boxes are sorted by size into tiers, each tier has a
 * grid to suit its size, and only a few cells are searched. The grids have no edges: a cell is
 * found by a hash of its tier, place and class. No box, however large or remote, can therefore
 * crowd the others together. All this decides only which pairs are tested, never the result. */
#ifndef OPHOST_OPS_BOX_SUPPRESSION_H
#define OPHOST_OPS_BOX_SUPPRESSION_H

#include "geometry.h"

enum {
    TIER_BITS = 4,     /* along an axis, the sizes of a tier span a factor of 2**4 */
    MOST_TIERS = 8192, /* any further ones share the last */
    SIZE_SAMPLES = 32,
};
/* Lets the search allow for rounding in areas, as long as each is within half of this margin. */
#define MARGIN 0.02
/* A shared area below this has too few bits left for the margin. */
#define TINY_AREA (REAL_BYTES == 4 ? 1e-42 : 1e-320)

typedef struct { Box box; real class_id; } Candidate;

/* Kept boxes, tested all at once. An unused lane has the class NaN, and so suppresses nothing. */
typedef struct { Boxes boxes; vector class_id; } Block;

/* Blocks, each of which leads to an older one. Block 0 ends every chain. */
typedef struct { int64_t newest, size; } Chain;

/* A candidate as the search sees it. `spread` is the greatest distance from its centre to that
 * of a box that overlaps it enough, in sizes of either box. */
typedef struct { double centre[2], size[2], spread; } Extent;

typedef struct {
    int64_t key;
    double spread, density[2]; /* cells in a unit of length */
    double smallest[2], largest[2], first[2], last[2]; /* the range of its sizes and centres */
    Chain all;
} Tier;

typedef struct {
    real threshold, pad;
    double spread, tiny_area, typical[2]; /* the size in the middle of one tier */
    Tier *tiers;
    Chain *buckets;
    Block *blocks;
    int64_t *older, tier_count, opened, comparisons;
    int bucket_bits;
} Kept;

OPH_INLINE double lesser(double a, double b) { return a < b ? a : b; }
OPH_INLINE double greater(double a, double b) { return a > b ? a : b; }

/* The bits of a positive number rise with its logarithm, by 2**52 for each doubling. */
OPH_INLINE int64_t bits_of(double value) {
    int64_t whole;
    memcpy(&whole, &value, sizeof whole);
    return whole;
}

/* Whether the box can overlap another by over the threshold. */
OPH_INLINE int measure(const Kept *kept, const Box *box, Extent *extent) {
    if (kept->threshold < 0) { /* even boxes that are far apart, or empty, suppress each other */
        *extent = (Extent){{0, 0}, {1, 1}, 0};
        return 1;
    }
    real size[2];
    EACH(axis, 2) {
        extent->centre[axis] = 0.5 * box->low[axis] + 0.5 * box->high[axis];
        extent->size[axis] = size[axis] = box->high[axis] - box->low[axis] + kept->pad;
    }
    /* Of a box that rounding has distorted, all we know is that it must touch the other. */
    double area = extent->size[0] * extent->size[1];
    int is_sound = box->area > greater(area * (1 - MARGIN / 2), kept->tiny_area);
    extent->spread = is_sound ? kept->spread : INFINITY;
    return (area_of(size[0], size[1]) > 0) & (box->area < INFINITY);
}

/* How far apart the centres of a box and of one that suppresses it can be, at the most. */
OPH_INLINE double reach_of(double size, double other, double spread) {
    return lesser(lesser(size, other) * spread, (size + other) * (0.5 + MARGIN));
}

/* The geometric mean of some of the sizes, so that most boxes fall into one tier. */
static void find_typical_size(Kept *kept, const Candidate *candidates, int64_t count) {
    int64_t totals[2] = {0, 0}, found = 0;
    Extent extent;
    for (int64_t i = 0; i < count; i += count / SIZE_SAMPLES + 1) {
        if (!measure(kept, &candidates[i].box, &extent)) continue;
        EACH(axis, 2) totals[axis] += bits_of(extent.size[axis]) / SIZE_SAMPLES;
        found++;
    }
    EACH(axis, 2) {
        int64_t mean = found ? totals[axis] / found * SIZE_SAMPLES : bits_of(1);
        memcpy(&kept->typical[axis], &mean, sizeof mean);
    }
}

/* The tier for a box of this extent, which is opened if it is the first. */
OPH_INLINE Tier *tier_of(Kept *kept, const Extent *extent) {
    int64_t level[2];
    EACH(axis, 2) {
        int64_t doublings = (bits_of(extent->size[axis]) - bits_of(kept->typical[axis])) >> 52;
        level[axis] = (doublings + TIER_BITS / 2 + 1024 * TIER_BITS) / TIER_BITS - 1024;
    }
    int64_t key = (level[0] * 4096 + level[1]) * 2 + (extent->spread == INFINITY);
    Tier *tier = kept->tiers, *end = tier + kept->tier_count;
    for (; tier < end; tier++)
        if (tier->key == key) return tier;
    if (kept->tier_count == MOST_TIERS) return end - 1;
    kept->tier_count++;
    *tier = (Tier){.key = key};
    EACH(axis, 2) {
        tier->smallest[axis] = tier->first[axis] = INFINITY, tier->last[axis] = -INFINITY;
        /* A cell is a little longer than the stretch that is searched for an average box. */
        double size = ldexp(kept->typical[axis], level[axis] * TIER_BITS);
        tier->density[axis] = 0.4 / reach_of(size, size, extent->spread);
    }
    return tier;
}

OPH_INLINE int64_t cell_of(double position, double density) {
    return (int64_t)lesser(greater(position * density, -0x1p61), 0x1p61);
}

OPH_INLINE Chain *bucket_of(const Kept *kept, const Tier *tier, real class_id, int64_t x,
                            int64_t y) {
    const uint64_t odd = 0x9e3779b97f4a7c15u, other = 0xc2b2ae3d27d4eb4fu;
    uint64_t hash = bits_of(class_id + 0.0) + tier->key; /* the sum turns -0 into 0 */
    hash = (hash ^ hash >> 32) * odd + x * other + y;
    return kept->buckets + ((hash ^ hash >> 32) * odd >> (64 - kept->bucket_bits));
}

OPH_INLINE int chain_suppresses(Kept *kept, const Chain *chain, const Block *candidate) {
    for (int64_t at = chain->newest; at; at = kept->older[at]) {
        const Block *block = kept->blocks + at;
        vector overlap = iou(&block->boxes, &candidate->boxes, kept->pad);
        kept->comparisons += LANES;
        if (any_lane((bits)(overlap > kept->threshold) &
                     (bits)(block->class_id == candidate->class_id)))
            return 1;
    }
    return 0;
}

/* The bucket `searched` is known to hold no box that suppresses the candidate. */
OPH_INLINE int tier_suppresses(Kept *kept, const Tier *tier, const Extent *extent,
                               const Block *candidate, const Chain *searched) {
    double spread = greater(extent->spread, tier->spread), ratio = 1 + 2 * spread, cells = 1;
    int64_t first[2], last[2];
    EACH(axis, 2) {
        double centre = extent->centre[axis], size = extent->size[axis];
        if (size > tier->largest[axis] * ratio || size * ratio < tier->smallest[axis]) return 0;
        double reach = reach_of(size, tier->largest[axis], spread) + fabs(centre) * 1e-15;
        if (!(reach < INFINITY)) return chain_suppresses(kept, &tier->all, candidate);
        double from = greater(centre - reach, tier->first[axis]);
        double to = lesser(centre + reach, tier->last[axis]);
        if (from > to) return 0;
        first[axis] = cell_of(from, tier->density[axis]);
        last[axis] = cell_of(to, tier->density[axis]);
        cells *= last[axis] - first[axis] + 1;
    }
    if (cells * LANES > tier->all.size) return chain_suppresses(kept, &tier->all, candidate);
    for (int64_t y = first[1]; y <= last[1]; y++)
        for (int64_t x = first[0]; x <= last[0]; x++) {
            const Chain *bucket = bucket_of(kept, tier, candidate->class_id[0], x, y);
            if (bucket != searched && chain_suppresses(kept, bucket, candidate)) return 1;
        }
    return 0;
}

OPH_INLINE void append(Kept *kept, Chain *chain, const Candidate *candidate) {
    int lane = chain->size++ % LANES;
    if (!lane) {
        kept->older[++kept->opened] = chain->newest;
        chain->newest = kept->opened;
        kept->blocks[kept->opened] = (Block){in_every_lane(&candidate->box), splat(NAN)};
    }
    set_lane(&kept->blocks[chain->newest].boxes, lane, &candidate->box);
    kept->blocks[chain->newest].class_id[lane] = candidate->class_id;
}

/* Whether the candidate survives. If it does, it is filed. */
OPH_INLINE int admit(Kept *kept, const Candidate *candidate) {
    Extent extent;
    if (!measure(kept, &candidate->box, &extent) || isnan(candidate->class_id)) return 1;
    Block lanes = {in_every_lane(&candidate->box), splat(candidate->class_id)};
    Tier *own = tier_of(kept, &extent);
    Chain *home = bucket_of(kept, own, candidate->class_id,
                            cell_of(extent.centre[0], own->density[0]),
                            cell_of(extent.centre[1], own->density[1]));
    /* Most boxes that fall do so to one in their own cell. */
    if (chain_suppresses(kept, home, &lanes)) return 0;
    for (const Tier *tier = kept->tiers; tier < kept->tiers + kept->tier_count; tier++)
        if (tier_suppresses(kept, tier, &extent, &lanes, home)) return 0;

    append(kept, home, candidate);
    append(kept, &own->all, candidate);
    own->spread = greater(own->spread, extent.spread);
    EACH(axis, 2) {
        own->smallest[axis] = lesser(own->smallest[axis], extent.size[axis]);
        own->largest[axis] = greater(own->largest[axis], extent.size[axis]);
        own->first[axis] = lesser(extent.centre[axis], own->first[axis]);
        own->last[axis] = greater(extent.centre[axis], own->last[axis]);
    }
    return 1;
}

typedef struct { int64_t survivors, comparisons; } Outcome;

/* Put in `survivors` the first `limit` candidates that no earlier survivor of their class overlaps
 * by over `threshold`. */
static int suppress(const Candidate *candidates, int64_t count, real threshold, real pad,
                    int64_t limit, int64_t *survivors, Outcome *outcome) {
    limit = smaller(limit, count);
    int bucket_bits = 1;
    while ((int64_t)LANES << bucket_bits < 2 * limit) bucket_bits++;
    int64_t bucket_count = (int64_t)1 << bucket_bits, most_tiers = smaller(count, MOST_TIERS);
    int64_t most_blocks = 2 * vectors_for(limit) + bucket_count + smaller(limit, MOST_TIERS);
    SCRATCH(Tier, tiers, most_tiers);
    SCRATCH(Chain, buckets, bucket_count);
    SCRATCH(Block, room, most_blocks);
    SCRATCH(int64_t, older, most_blocks);
    memset(buckets, 0, bucket_count * sizeof *buckets);
    Block *aligned = (Block *)(((uintptr_t)room + 63) & ~(uintptr_t)63);

    /* The overlap of two boxes is at most that of their shadows on an axis. At an overlap of t,
     * the farthest shadow is 1 / t times as long, and shares one end. */
    double overlap = fabs(lesser(threshold, 1)) * (1 - 2 * MARGIN);
    Kept kept = {threshold, pad, (1 - overlap) / (2 * overlap), TINY_AREA / overlap,
                 .tiers = tiers, buckets, aligned, older, .bucket_bits = bucket_bits};
    find_typical_size(&kept, candidates, count);
    int64_t found = 0;
    for (int64_t i = 0; i < count && found < limit; i++)
        if (admit(&kept, candidates + i)) survivors[found++] = i;
    *outcome = (Outcome){found, kept.comparisons};
    return OPH_OK;
}

#endif
