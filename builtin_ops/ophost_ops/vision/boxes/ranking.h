/* The best of many scores, in order: a selection and a stable radix sort, in linear time. */
#ifndef OPHOST_OPS_BOX_RANKING_H
#define OPHOST_OPS_BOX_RANKING_H

#include "geometry.h"

enum { FEW = 48 /* up to here, insertion beats filling a histogram */, WIDEST_DIGIT = 11 };

#if REAL_BYTES == 4
typedef uint32_t Key;
#else
typedef uint64_t Key;
#endif

/* The least of some keys, and the range of the bits in which the distances from it differ. */
typedef struct { Key base; int start, stop; } KeyRange;

/* An integer that falls as the score rises. */
OPH_INLINE Key key_of(real score) {
    Key key;
    memcpy(&key, &score, sizeof key);
    return key >= (Key)SIGN_BIT ? key : (Key)SIGN_BIT - key;
}

static KeyRange range_of(const Key *keys, int64_t count) {
    Key base = keys[0], top = keys[0], used = 0;
    for (int64_t i = 0; i < count; i++) {
        base = keys[i] < base ? keys[i] : base;
        top = keys[i] > top ? keys[i] : top;
        used |= keys[i];
    }
    if (top == base) return (KeyRange){base, 0, 0};
    return (KeyRange){base, __builtin_ctzll(used), 64 - __builtin_clzll(top - base)};
}

OPH_INLINE int widest_digit(int64_t count) { return count > 2048 ? WIDEST_DIGIT : 8; }

OPH_INLINE Key digit(Key key, Key base, int shift, int width) {
    return (Key)(key - base) >> shift & ((1 << width) - 1);
}

/* For each value of one digit, how many keys have a smaller one. */
static void digit_starts(const Key *keys, int64_t count, Key base, int shift, int width,
                         int64_t *restrict starts) {
    memset(starts, 0, sizeof *starts << width);
    for (int64_t i = 0; i < count; i++) starts[digit(keys[i], base, shift, width)]++;
    for (int64_t value = 0, total = 0; value < 1 << width; value++) {
        int64_t own = starts[value];
        starts[value] = total, total += own;
    }
}

/* Move to the front the keys whose first digit lets them be among the `limit` least. */
static int64_t shortlist(Key *keys, int64_t *order, int64_t count, int64_t limit) {
    KeyRange range = range_of(keys, count);
    int width = widest_digit(count), shift = range.stop > width ? range.stop - width : 0;
    int64_t starts[1 << WIDEST_DIGIT], kept = 0;
    digit_starts(keys, count, range.base, shift, width, starts);
    for (int64_t i = 0; i < count; i++) {
        Key key = keys[i];
        keys[kept] = key, order[kept] = order[i];
        kept += starts[digit(key, range.base, shift, width)] < limit;
    }
    return kept;
}

static void insertion_sort(Key *keys, int64_t *order, int64_t count) {
    for (int64_t i = 1; i < count; i++) {
        Key key = keys[i];
        int64_t index = order[i], place = i;
        for (; place > 0 && keys[place - 1] > key; place--)
            keys[place] = keys[place - 1], order[place] = order[place - 1];
        keys[place] = key, order[place] = index;
    }
}

static int radix_sort(Key *keys, int64_t *order, int64_t count) {
    KeyRange range = range_of(keys, count);
    int used = range.stop - range.start, widest = widest_digit(count);
    if (!used) return OPH_OK;
    int passes = (used + widest - 1) / widest, width = (used + passes - 1) / passes;
    SCRATCH(Key, spare_keys, count);
    SCRATCH(int64_t, spare_order, count);
    Key *both_keys[] = {keys, spare_keys};
    int64_t *both_orders[] = {order, spare_order}, starts[1 << WIDEST_DIGIT];
    for (int pass = 0; pass < passes; pass++) {
        int shift = range.start + pass * width, from = pass % 2;
        Key *these_keys = both_keys[from], *next_keys = both_keys[!from];
        int64_t *this_order = both_orders[from], *next_order = both_orders[!from];
        digit_starts(these_keys, count, range.base, shift, width, starts);
        for (int64_t i = 0; i < count; i++) {
            int64_t place = starts[digit(these_keys[i], range.base, shift, width)]++;
            next_keys[place] = these_keys[i], next_order[place] = this_order[i];
        }
    }
    if (passes % 2) memcpy(order, spare_order, count * sizeof *order);
    return OPH_OK;
}

/* Put in `order`, which has room for `count`, the indices of the `limit` highest scores above
 * `floor`, and their number in `ranked`. The earlier of equals goes first. */
static int best_first(const real *scores, int64_t count, real floor, int64_t limit, int64_t *order,
                      int64_t *ranked) {
    SCRATCH(Key, keys, count);
    int64_t found = 0;
    for (int64_t i = 0; i < count; i++) {
        keys[found] = key_of(scores[i]), order[found] = i;
        found += scores[i] > floor;
    }
    if (found > FEW && found > limit + limit / 2) found = shortlist(keys, order, found, limit);
    *ranked = smaller(found, limit);
    if (found > FEW) return radix_sort(keys, order, found);
    insertion_sort(keys, order, found);
    return OPH_OK;
}

#endif
