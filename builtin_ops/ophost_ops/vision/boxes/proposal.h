/* Proposal and MultiProposal, an image to a task. */
#include "ranking.h"
#include "suppression.h"

#define REJECTED (-1) /* the score of a box that is used only when nothing else is left */

/* As proposal.py lays them out. */
typedef struct { int64_t images, anchors, cells, entrants, rows, iou_loss; } ProposalLayout;
typedef struct { real stride, min_size, threshold, sizes[/* anchors */][2]; } ProposalSettings;

typedef struct {
    const real *cls_prob, *bbox_pred, *im_info;
    real *out, *out_scores;
    const real *places; /* the column of each cell, and then the row of each */
    const ProposalLayout *layout;
    const ProposalSettings *settings;
} ProposalJob;

/* Along one axis, the clipped corners of one anchor in each cell. NaN passes through. */
static void place_anchor(const ProposalJob *job, const real *deltas, const real *places, real size,
                         real end, real *lows, real *highs) {
    int64_t cells = job->layout->cells;
    real stride = job->settings->stride;
    int iou_loss = job->layout->iou_loss;
    for (int64_t i = 0; i < cells; i += LANES)
        AT(highs + i) = load_some(deltas + 2 * cells + i, cells - i);
    if (!iou_loss) exponentials((vector *)highs, vectors_for(cells));
    for (int64_t i = 0; i < cells; i += LANES) {
        vector centre = load_some(places + i, cells - i) * stride + (stride - 1) * HALF;
        vector first = load_some(deltas + i, cells - i), second = AT(highs + i), low, high;
        if (iou_loss) {
            low = centre - (size - 1) * HALF + first, high = centre + (size - 1) * HALF + second;
        } else {
            vector moved = first * size + centre, half = (second * size - 1) * HALF;
            low = moved - half, high = moved + half;
        }
        AT(lows + i) = higher(splat(0), lower(splat(end), low));
        AT(highs + i) = higher(splat(0), lower(splat(end), high));
    }
}

/* The box whose corners are `pitch` apart. A small one is enlarged, and NaN becomes 0. */
OPH_INLINE Box region_at(const real *box, int64_t pitch, real min_size) {
    int is_small = (box[2 * pitch] - box[0] + 1 < min_size) |
                   (box[3 * pitch] - box[pitch] + 1 < min_size);
    real margin = is_small ? min_size * HALF : 0, corners[4];
    EACH(k, 4) corners[k] = larger_real(box[k * pitch], 0) + (k < 2 ? -margin : margin);
    return corner_box(corners, 1);
}

static int propose_image(void *closure, int64_t image) {
    const ProposalJob *job = closure;
    const ProposalLayout at = *job->layout;
    const ProposalSettings *settings = job->settings;
    const real *info = job->im_info + 3 * image, extent[] = {info[1], info[0]};
    real min_size = settings->min_size * info[2], inside[2];
    EACH(axis, 2) inside[axis] = trunc(extent[axis] / settings->stride);

    int64_t pitch = vectors_for(at.cells) * LANES, count = at.cells * at.anchors;
    SCRATCH(real, boxes, at.anchors * 4 * pitch);
    SCRATCH(real, scores, count); /* in (y, x, anchor) order */
    SCRATCH(real, line, at.cells);
    for (int64_t anchor = 0; anchor < at.anchors; anchor++) {
        const real *deltas = job->bbox_pred + (image * at.anchors + anchor) * 4 * at.cells;
        const real *given = job->cls_prob + ((2 * image + 1) * at.anchors + anchor) * at.cells;
        real *box = boxes + anchor * 4 * pitch;
        for (int axis = 0; axis < 2; axis++)
            place_anchor(job, deltas + axis * at.cells, job->places + axis * at.cells,
                         settings->sizes[anchor][axis], extent[axis] - 1, box + axis * pitch,
                         box + (axis + 2) * pitch);
        for (int64_t i = 0; i < at.cells; i += LANES) {
            vector score = load_some(given + i, at.cells - i);
            bits counts = (bits)(score > -(real)INFINITY);
            EACH(axis, 2) {
                vector size = AT(box + (axis + 2) * pitch + i) - AT(box + axis * pitch + i) + 1;
                vector place = load_some(job->places + axis * at.cells + i, at.cells - i);
                counts &= (bits)(size >= min_size) & (bits)(place < inside[axis]);
            }
            AT(line + i) = choose(counts, score, splat(REJECTED));
        }
        for (int64_t cell = 0; cell < at.cells; cell++)
            scores[cell * at.anchors + anchor] = line[cell];
    }

    /* Without the rejected boxes, if there are enough others, the scores' range is far narrower. */
    SCRATCH(int64_t, order, count);
    int64_t ranked;
    if (best_first(scores, count, REJECTED, at.entrants, order, &ranked)) return OPH_NO_MEMORY;
    if (ranked < at.entrants && best_first(scores, count, -INFINITY, at.entrants, order, &ranked))
        return OPH_NO_MEMORY;
    SCRATCH(Candidate, candidates, ranked);
    SCRATCH(int64_t, survivors, ranked);
    for (int64_t rank = 0; rank < ranked; rank++) {
        int64_t cell = order[rank] / at.anchors, anchor = order[rank] % at.anchors;
        Box box = region_at(boxes + anchor * 4 * pitch + cell, pitch, min_size);
        candidates[rank] = (Candidate){box, 0};
    }
    Outcome outcome;
    if (suppress(candidates, ranked, settings->threshold, 1, at.rows, survivors, &outcome))
        return OPH_NO_MEMORY;
    for (int64_t place = 0; place < at.rows; place++) {
        int64_t row = image * at.rows + place, rank = survivors[place % outcome.survivors];
        const Box *box = &candidates[rank].box;
        real *out = job->out + 5 * row;
        out[0] = image;
        EACH(axis, 2) out[1 + axis] = box->low[axis], out[3 + axis] = box->high[axis];
        if (job->out_scores) job->out_scores[row] = scores[order[rank]];
    }
    return OPH_OK;
}

static int run_proposal(ProposalJob job) {
    const ProposalLayout *at = job.layout;
    return oph_parallel_for(propose_image, &job, at->images,
                            128 * at->images * at->anchors * at->cells);
}
