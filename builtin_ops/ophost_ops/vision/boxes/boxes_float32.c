/* The box operators that sort, match or suppress, in float32. */
#define REAL_BYTES 4
#include "box_nms.h"
#include "multibox_detection.h"
#include "multibox_target.h"
#include "proposal.h"

/* `sources` and `comparisons`, which gets the pairs of boxes tested in each image, may be null. */
OPH_EXPORT int nms(const float *data, float *out, int64_t *sources, int64_t *comparisons,
                   const int64_t *layout, float overlap, float floor) {
    NmsJob job = {data, out, sources, comparisons, (void *)layout, overlap, floor};
    return run_nms(nms_image, job, 32);
}

OPH_EXPORT int nms_gradient(const float *grad, float *out, const int64_t *sources,
                            const int64_t *layout) {
    return run_nms(return_image, (NmsJob){grad, out, (int64_t *)sources, NULL, (void *)layout}, 1);
}

OPH_EXPORT int match(const float *data, float *row_out, float *column_out, int64_t images,
                     int64_t rows, int64_t columns, int64_t topk, float sign, float floor) {
    return run_matching(
        (MatchJob){data, row_out, column_out, images, rows, columns, topk, sign, floor});
}

OPH_EXPORT int propose(const float *cls_prob, const float *bbox_pred, const float *im_info,
                       float *out, float *out_scores, const float *places,
                       const int64_t *layout, const float *settings) {
    return run_proposal((ProposalJob){cls_prob, bbox_pred, im_info, out, out_scores, places,
                                      (void *)layout, (void *)settings});
}

OPH_EXPORT int detect(const float *cls_prob, const float *loc_pred, const float *anchors,
                      float *out, const int64_t *layout, const float *settings) {
    return run_detection(
        (DetectionJob){cls_prob, loc_pred, anchors, out, (void *)layout, (void *)settings});
}

OPH_EXPORT int targets(const float *anchors, const float *labels, const float *cls_pred,
                       float *offsets, float *mask, float *classes, const int64_t *layout,
                       const float *settings) {
    return run_targets((TargetJob){anchors, labels, cls_pred, offsets, mask, classes,
                                   (void *)layout, (void *)settings});
}
