/* The box operators that sort, match or suppress, in float64. */
#define REAL_BYTES 8
#include "box_nms.h"
#include "multibox_detection.h"
#include "multibox_target.h"
#include "proposal.h"

/* `sources` and `comparisons`, which gets the pairs of boxes tested in each image, may be null. */
OPH_EXPORT int nms(const double *data, double *out, int64_t *sources, int64_t *comparisons,
                   const int64_t *layout, double overlap, double floor) {
    NmsJob job = {data, out, sources, comparisons, (void *)layout, overlap, floor};
    return run_nms(nms_image, job, 32);
}

OPH_EXPORT int nms_gradient(const double *grad, double *out, const int64_t *sources,
                            const int64_t *layout) {
    return run_nms(return_image, (NmsJob){grad, out, (int64_t *)sources, NULL, (void *)layout}, 1);
}

OPH_EXPORT int match(const double *data, double *row_out, double *column_out, int64_t images,
                     int64_t rows, int64_t columns, int64_t topk, double sign, double floor) {
    return run_matching(
        (MatchJob){data, row_out, column_out, images, rows, columns, topk, sign, floor});
}

OPH_EXPORT int propose(const double *cls_prob, const double *bbox_pred, const double *im_info,
                       double *out, double *out_scores, const double *places,
                       const int64_t *layout, const double *settings) {
    return run_proposal((ProposalJob){cls_prob, bbox_pred, im_info, out, out_scores, places,
                                      (void *)layout, (void *)settings});
}

OPH_EXPORT int detect(const double *cls_prob, const double *loc_pred, const double *anchors,
                      double *out, const int64_t *layout, const double *settings) {
    return run_detection(
        (DetectionJob){cls_prob, loc_pred, anchors, out, (void *)layout, (void *)settings});
}

OPH_EXPORT int targets(const double *anchors, const double *labels, const double *cls_pred,
                       double *offsets, double *mask, double *classes, const int64_t *layout,
                       const double *settings) {
    return run_targets((TargetJob){anchors, labels, cls_pred, offsets, mask, classes,
                                   (void *)layout, (void *)settings});
}
