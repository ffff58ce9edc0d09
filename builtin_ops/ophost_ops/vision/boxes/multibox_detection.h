/* MultiBoxDetection, an image to a task. */
#include "ranking.h"
#include "suppression.h"

enum { ANCHOR_BLOCK = 2048 };

/* As multibox_detection.py lays them out. Unless it `suppresses`, it does not sort either. */
typedef struct {
    int64_t images, classes, count, background, topk, clip, force, suppresses;
} DetectionLayout;
typedef struct { real floor, overlap, variances[4]; } DetectionSettings;

typedef struct {
    const real *cls_prob, *loc_pred, *anchors;
    real *out;
    const DetectionLayout *layout;
    const DetectionSettings *settings;
} DetectionJob;

/* Each anchor's highest score, or else `floor`, and its class, not counting the background. */
static void best_classes(const real *probabilities, DetectionLayout at, real floor, real *scores,
                         real *classes) {
    for (int64_t start = 0; start < at.count; start += ANCHOR_BLOCK) {
        int64_t stop = smaller(start + ANCHOR_BLOCK, at.count);
        for (int64_t i = start; i < stop; i += LANES)
            AT(scores + i) = splat(floor), AT(classes + i) = splat(0);
        vector class_id = splat(0);
        for (int64_t channel = 0; channel < at.classes; channel++) {
            if (channel == at.background) continue;
            const real *line = probabilities + channel * at.count;
            for (int64_t i = start; i < stop; i += LANES) {
                vector score = load_some(line + i, stop - i), best = AT(scores + i);
                /* Classes only rise, so this is a choice. */
                vector claim = (vector)((bits)(score > best) & (bits)class_id);
                AT(classes + i) = higher(claim, AT(classes + i));
                AT(scores + i) = higher(score, best);
            }
            class_id += 1;
        }
    }
}

/* Fill `order` from `first` on with the indices of the scores above `floor`, less the `first`
 * earliest. Returns how many there are in all. */
static int64_t add_unsorted(const real *scores, int64_t count, real floor, int64_t first,
                            int64_t *order) {
    int64_t found = 0, i = 0;
    for (; i < count && found < first; i++) found += scores[i] > floor;
    for (; i < count; i++) order[found] = i, found += scores[i] > floor;
    return found;
}

static int detect_image(void *closure, int64_t image) {
    const DetectionJob job = *(DetectionJob *)closure;
    const DetectionLayout at = *job.layout;
    const DetectionSettings settings = *job.settings;
    const real *offsets = job.loc_pred + image * 4 * at.count;
    real *rows = job.out + image * 6 * at.count;

    SCRATCH(real, scores, at.count);
    SCRATCH(real, classes, at.count);
    SCRATCH(int64_t, order, at.count);
    best_classes(job.cls_prob + image * at.classes * at.count, at, settings.floor, scores, classes);
    int64_t ranked = 0;
    if (at.suppresses && best_first(scores, at.count, settings.floor, at.topk, order, &ranked))
        return OPH_NO_MEMORY;
    /* Past the cut, MXNet leaves the rows it had before sorting, and saved results have them. */
    int64_t shown = ranked;
    if (!at.suppresses || ranked == at.topk)
        shown = add_unsorted(scores, at.count, settings.floor, ranked, order);

    SCRATCH(real, growths, 2 * shown);
    fill(growths + 2 * shown, LANES, 0);
    for (int64_t rank = 0; rank < shown; rank++) {
        const real *offset = offsets + 4 * order[rank] + 2;
        EACH(axis, 2) growths[2 * rank + axis] = offset[axis] * settings.variances[axis + 2];
    }
    exponentials((vector *)growths, vectors_for(2 * shown));
    for (int64_t rank = 0; rank < shown; rank++) {
        int64_t i = order[rank];
        real *row = rows + 6 * rank;
        row[0] = at.suppresses ? -1 : classes[i], row[1] = scores[i];
        EACH(axis, 2) {
            real low = job.anchors[4 * i + axis], high = job.anchors[4 * i + axis + 2];
            real size = high - low, shift = offsets[4 * i + axis] * settings.variances[axis];
            real centre = shift * size + (low + high) * HALF;
            real half = growths[2 * rank + axis] * size * HALF;
            low = centre - half, high = centre + half;
            row[axis + 2] = at.clip ? clamped(low, 1) : low;
            row[axis + 4] = at.clip ? clamped(high, 1) : high;
        }
    }
    fill(rows + 6 * shown, 6 * (at.count - shown), -1);

    SCRATCH(Candidate, candidates, ranked);
    SCRATCH(int64_t, survivors, ranked);
    for (int64_t rank = 0; rank < ranked; rank++)
        candidates[rank] = (Candidate){corner_box(rows + 6 * rank + 2, 0),
                                       at.force ? 0 : classes[order[rank]]};
    Outcome outcome;
    if (suppress(candidates, ranked, settings.overlap, 0, ranked, survivors, &outcome))
        return OPH_NO_MEMORY;
    for (int64_t *rank = survivors; rank < survivors + outcome.survivors; rank++)
        rows[6 * *rank] = classes[order[*rank]];
    return OPH_OK;
}

static int run_detection(DetectionJob job) {
    const DetectionLayout *at = job.layout;
    return oph_parallel_for(detect_image, &job, at->images,
                            at->images * at->count * (at->classes + 96));
}
