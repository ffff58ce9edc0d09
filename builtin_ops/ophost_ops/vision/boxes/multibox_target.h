/* MultiBoxTarget, an image to a task. */
#include "matching.h"

enum { SOFTMAX_VECTORS = 1024 / LANES };
#define LEAST_OVERLAP 1e-6f /* with which a truth can claim an anchor */

/* As multibox_target.py lays them out. */
typedef struct {
    int64_t images, count, truths, label_width, classes, fewest_negatives;
} TargetLayout;
typedef struct {
    real threshold, ignored, negative_overlap, negative_ratio, variances[4];
} TargetSettings;

typedef struct {
    const real *anchors, *labels, *cls_pred;
    real *offsets, *mask, *classes;
    const TargetLayout *layout;
    const TargetSettings *settings;
    const Boxes *table; /* the anchors again */
} TargetJob;

/* The anchor of each truth and then the truth of each anchor, or -1, go in `partners`. Each
 * anchor's greatest overlap with any truth goes in `best`. */
static int assign(const TargetJob *job, const real *labels, int64_t truths, int64_t *partners,
                  real *best) {
    int64_t count = job->layout->count, pitch = vectors_for(count) * LANES;
    SCRATCH(real, overlaps, truths * pitch);
    fill(best, pitch, 0);
    for (int64_t truth = 0; truth < truths; truth++) {
        Box box = corner_box(labels + truth * job->layout->label_width + 1, 0);
        Boxes lanes = in_every_lane(&box);
        const Boxes *anchors = job->table;
        for (int64_t i = 0; i < pitch; i += LANES) {
            vector overlap = higher(iou(&lanes, anchors++, 0), splat(0));
            AT(overlaps + truth * pitch + i) = overlap;
            AT(best + i) = higher(overlap, AT(best + i));
        }
    }
    if (match_greedily(overlaps, truths, count, pitch, 1, LEAST_OVERLAP, partners))
        return OPH_NO_MEMORY;
    int64_t *truth_of = partners + truths;
    for (int64_t i = 0; i < count; i++)
        if (best[i] > job->settings->threshold && truth_of[i] < 0)
            for (truth_of[i] = 0; overlaps[truth_of[i] * pitch + i] < best[i];) truth_of[i]++;
    return OPH_OK;
}

/* For each anchor, minus the softmax probability of the background. */
static void find_hardness(const real *logits, int64_t classes, int64_t count, real *hardness) {
    vector tops[SOFTMAX_VECTORS], powers[SOFTMAX_VECTORS], totals[SOFTMAX_VECTORS];
    for (int64_t start = 0; start < count; start += SOFTMAX_VECTORS * LANES) {
        int64_t left = count - start, vectors = smaller(vectors_for(left), SOFTMAX_VECTORS);
        vector *background = (vector *)(hardness + start);
        for (int64_t v = 0; v < vectors; v++)
            tops[v] = load_some(logits + start + v * LANES, left - v * LANES), totals[v] = splat(0);
        for (int64_t class_id = 1; class_id < classes; class_id++) {
            const real *line = logits + class_id * count + start;
            for (int64_t v = 0; v < vectors; v++)
                tops[v] = higher(load_some(line + v * LANES, left - v * LANES), tops[v]);
        }
        for (int64_t class_id = 0; class_id < classes; class_id++) {
            const real *line = logits + class_id * count + start;
            vector *target = class_id ? powers : background;
            for (int64_t v = 0; v < vectors; v++)
                target[v] = load_some(line + v * LANES, left - v * LANES) - tops[v];
            exponentials(target, vectors);
            for (int64_t v = 0; v < vectors; v++) totals[v] += target[v];
        }
        for (int64_t v = 0; v < vectors; v++) background[v] = -background[v] / totals[v];
    }
}

/* Give the class 0 to the anchors that are to be trained as background. */
static int mine(const TargetJob *job, int64_t image, const int64_t *truth_of, const real *overlaps,
                int64_t positives) {
    const TargetLayout at = *job->layout;
    float share = (float)positives * (float)job->settings->negative_ratio;
    int64_t wanted = share < (double)at.count ? (int64_t)share : at.count, found;
    if (wanted < at.fewest_negatives) wanted = at.fewest_negatives;
    SCRATCH(real, hardness, at.count);
    SCRATCH(int64_t, order, at.count);
    find_hardness(job->cls_pred + image * at.classes * at.count, at.classes, at.count, hardness);
    real most_overlap = job->settings->negative_overlap;
    for (int64_t i = 0; i < at.count; i++)
        hardness[i] = (truth_of[i] < 0) & (overlaps[i] < most_overlap) ? hardness[i] : -INFINITY;
    if (best_first(hardness, at.count, -INFINITY, wanted, order, &found)) return OPH_NO_MEMORY;
    for (int64_t i = 0; i < found; i++) job->classes[image * at.count + order[i]] = 0;
    return OPH_OK;
}

static int target_image(void *closure, int64_t image) {
    const TargetJob *job = closure;
    const TargetLayout at = *job->layout;
    const TargetSettings settings = *job->settings;
    const real *labels = job->labels + image * at.truths * at.label_width;
    real *offsets = job->offsets + image * 4 * at.count, *mask = job->mask + image * 4 * at.count;
    real *classes = job->classes + image * at.count;
    int64_t truths = 0, positives = 0;
    while (truths < at.truths && labels[truths * at.label_width] != -1) truths++;
    int mines = settings.negative_ratio > 0;
    fill(offsets, 4 * at.count, 0);
    fill(mask, 4 * at.count, 0);
    fill(classes, at.count, mines || !truths ? settings.ignored : 0);
    if (!truths) return OPH_OK;

    SCRATCH(int64_t, partners, truths + at.count);
    SCRATCH(real, overlaps, at.count);
    if (assign(job, labels, truths, partners, overlaps)) return OPH_NO_MEMORY;
    const int64_t *truth_of = partners + truths;
    for (int64_t i = 0; i < at.count; i++) {
        if (truth_of[i] < 0) continue;
        const real *label = labels + truth_of[i] * at.label_width;
        const real *box = label + 1, *anchor = job->anchors + 4 * i;
        vector growth = splat(1);
        EACH(axis, 2) {
            real size = anchor[axis + 2] - anchor[axis];
            real centre = (anchor[axis] + anchor[axis + 2]) * HALF;
            real shift = ((box[axis] + box[axis + 2]) * HALF - centre) / size;
            offsets[4 * i + axis] = shift / settings.variances[axis];
            growth[axis] = (box[axis + 2] - box[axis]) / size;
        }
        logarithms(&growth, 1);
        EACH(axis, 2) offsets[4 * i + axis + 2] = growth[axis] / settings.variances[axis + 2];
        fill(mask + 4 * i, 4, 1);
        classes[i] = label[0] + 1;
        positives++;
    }
    return mines ? mine(job, image, truth_of, overlaps, positives) : OPH_OK;
}

static int run_targets(TargetJob job) {
    const TargetLayout at = *job.layout;
    SCRATCH(Boxes, table, vectors_for(at.count));
    table[at.count / LANES] = (Boxes){0};
    for (int64_t i = 0; i < at.count; i++) {
        Box box = corner_box(job.anchors + 4 * i, 0);
        set_lane(table + i / LANES, i % LANES, &box);
    }
    job.table = table;
    return oph_parallel_for(target_image, &job, at.images,
                            8 * at.images * at.count * (at.truths + at.classes));
}
