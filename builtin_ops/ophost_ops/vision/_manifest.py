# Generated from the package's modules. While it is stale they are all imported, which is slower.
# fmt: off
# ruff: noqa
CHECKSUM = 1029547713
OPERATORS = [
    ["_contrib_box_iou", ".boxes.box_iou", [], 0],
    ["_contrib_box_nms", ".boxes.box_nms", ["_contrib_box_non_maximum_suppression"], 0],
    ["_contrib_box_decode", ".boxes.coding", [], 0],
    ["_contrib_box_encode", ".boxes.coding", [], 0],
    ["_contrib_bipartite_matching", ".boxes.matching", [], 0],
    ["_contrib_MultiBoxDetection", ".boxes.multibox_detection", ["MultiBoxDetection"], 0],
    ["_contrib_MultiBoxPrior", ".boxes.multibox_prior", ["MultiBoxPrior"], 0],
    ["_contrib_MultiBoxTarget", ".boxes.multibox_target", ["MultiBoxTarget"], 0],
    ["_contrib_MultiProposal", ".boxes.proposal", ["MultiProposal"], 0],
    ["_contrib_Proposal", ".boxes.proposal", ["Proposal"], 0],
    ["_contrib_DeformableConvolution", ".deformable.convolution", [], 0],
    ["_contrib_ModulatedDeformableConvolution", ".deformable.convolution", [], 0],
    ["_contrib_AdaptiveAvgPooling2D", ".sampling.adaptive_avg_pooling", [], 0],
    ["_contrib_BilinearResize2D", ".sampling.bilinear_resize", [], 0],
    ["BilinearSampler", ".sampling.bilinear_sampler", [], 0],
    ["_contrib_DeformablePSROIPooling", ".sampling.deformable_psroi_pooling", [], 0],
    ["GridGenerator", ".sampling.grid_generator", [], 0],
    ["_contrib_ROIAlign", ".sampling.roi_align", [], 0],
    ["ROIPooling", ".sampling.roi_pooling", [], 0],
    ["_contrib_PSROIPooling", ".sampling.roi_pooling", [], 0],
]
