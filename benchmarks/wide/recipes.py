"""The operators that growing their sample's axes would not give a fair or a valid call.

A recipe takes a number of elements, and returns the inputs and the parameters that change. An input
is a shape (with values like the sample's), an `Input`, or None to leave its shape to inference.
Inference also decides any inputs after those listed.
"""

from wide.cases import Input, boxes, probabilities, uniform, whole

# The operators that only passes make.
INTERNAL = ("_fused_", "_channel_terms", "_channels_", "_move_quantized_")

# Further rows, whose parameters lead to other code than the first sample's do.
_REDUCTIONS = ("sum", "mean", "max", "min", "prod", "nansum", "norm", "argmax", "argmin")
VARIANTS = {name: [{"axis": 0}, {"axis": 2}] for name in _REDUCTIONS} | {
    "Activation": [{"act_type": "tanh"}, {"act_type": "softrelu"}],
    "Pooling": [{"pool_type": "avg"}],
    "softmax": [{"axis": 1}],
    "sort": [{"axis": 0}],
    "topk": [{"k": 3}],
    "transpose": [{"axes": (1, 0, 2)}],
}


def odd(number):
    return int(number) | 1


def _matrix(n):
    return odd(0.9 * n**0.5), odd(1.1 * n**0.5)


def _images(n, channels, batch=3):
    return batch, channels, *_matrix(n / (batch * channels))


def _ids(shape, count, dtype=None):
    return Input(shape, whole, (0, count), dtype)


def _boxes(*shape, extent=1):
    return Input(shape, boxes, (extent,))


def _convolution(n):
    return [_images(n, 34)], {"num_filter": 38}


def _fully_connected(n):
    rows, columns = _matrix(n)
    return [(odd(rows / 8), columns)], {"num_hidden": rows}


def _embedding(n):
    count = odd(n / 63)
    return [_ids((count,), count)], {"input_dim": count, "output_dim": 63}


def _regions(channels, outputs_each, scale=0.5):
    def recipe(n):
        shape = _images(n, channels, batch=1)
        # In proportion to the map, each region would cost more as well as there being more.
        extent = min(shape[2], 60) / scale
        return [shape, _boxes(odd(n / outputs_each / 16), 5, extent=extent)], {}

    return recipe


def _deformable_regions(n):
    (data, rois), _ = _regions(40, 90)(n)
    return [data, rois, (rois.shape[0], 4, 3, 3)], {}


def _proposal(batch):
    def recipe(n):
        _, _, height, width = _images(n, 24, batch)
        info = Input((batch, 3), _image_info, (height, width))
        shapes = [(batch, channels, height, width) for channels in (12, 24)]
        return [*shapes, info], {"rpn_post_nms_top_n": 101}

    return recipe


def _image_info(shape, seed, height, width):
    return [[16 * height, 16 * width, 1]] * shape[0]


def _detection(n):
    count = odd(n / 100)
    scores = Input((2, 3, count), uniform)
    return [scores, (2, 4 * count), _boxes(1, count, 4)], {"nms_topk": 400}


def _targets(n):
    count = odd(n / 24)
    return [_boxes(1, count, 4), _boxes(2, 11, 5), (2, 6, count)], {}


def _box_encode(n):
    count = odd(n / 8)
    return [(2, count), _ids((2, count), 31), _boxes(2, count, 4), _boxes(2, 31, 4), (4,), (4,)], {}


def _resize(n):
    batch, channels, height, width = _images(n, 7)
    shape = (batch, channels, odd(height / 2), odd(width / 2))
    return [shape], {"height": height, "width": width}


def _col2im(n):
    height, width = _matrix(n / 18)
    return [(2, 18, (height - 1) * (width // 2 + 1))], {"output_size": (height, width)}


def _crop(n):
    shape = _images(n, 7)
    return [shape], {"h_w": (shape[2] - 4, shape[3] - 2)}


def _by_rows(n):
    rows, columns = _matrix(n)
    return [(rows, columns), _ids((rows,), columns)], {}


def _sequences(n):
    steps = odd(n ** (1 / 3))
    return [(steps, steps + 2, steps + 4), Input((steps + 2,), whole, (1, steps + 1))], {}


def _take(n):
    count = odd(n / 93)
    return [(3, count, 31), _ids((count,), count)], {}


def _scatter(n):
    count = odd(n / 31)
    indices = Input((2, count), _distinct_pairs)
    return [(count, 31), indices], {"shape": (2, count, 31)}


def _distinct_pairs(shape, seed):
    # With repeats, which value stays is unspecified.
    return [whole(shape[1:], seed, 0, 2), uniform(shape[1:], seed).argsort()]


def _gather(n):
    side = odd((n / 31) ** 0.5)
    return [(side, side, 31), _ids((2, odd(n / 31)), side)], {}


def creation(n):
    return [], {"shape": _matrix(n)}


RECIPES = {
    "BilinearSampler": lambda n: ([_images(n, 7), (3, 2, *_images(n, 7)[2:])], {}),
    "CTCLoss": lambda n: (
        [(101, odd(n / 2929), 29), Input((odd(n / 2929), 19), whole, (1, 28))],
        {},
    ),
    "Convolution": _convolution,
    "Crop": _crop,
    "Deconvolution": lambda n: _convolution(n / 2),
    "Embedding": _embedding,
    "FullyConnected": _fully_connected,
    "GridGenerator": lambda n: ([(3, 6)], {"target_shape": _matrix(n / 6)}),
    "RNN": lambda n: ([(odd(n**0.5 / 30), odd(n**0.5 / 8), 63)], {"state_size": 65}),
    "ROIPooling": _regions(11, 66),
    "SequenceLast": _sequences,
    "SequenceMask": _sequences,
    "SequenceReverse": _sequences,
    "SoftmaxOutput": _by_rows,
    "_arange": lambda n: ([], {"start": 0, "stop": odd(n), "step": 1, "repeat": 1}),
    "_contrib_BilinearResize2D": _resize,
    "_contrib_DeformableConvolution": lambda n: ([_images(n / 4, 17)], {"num_filter": 19}),
    "_contrib_DeformablePSROIPooling": _deformable_regions,
    "_contrib_ModulatedDeformableConvolution": lambda n: ([_images(n / 4, 17)], {"num_filter": 19}),
    "_contrib_MultiBoxDetection": _detection,
    "_contrib_MultiBoxPrior": lambda n: ([(1, 1, *_matrix(n / 16))], {}),
    "_contrib_MultiBoxTarget": _targets,
    "_contrib_MultiProposal": _proposal(2),
    "_contrib_PSROIPooling": _regions(36, 36),
    "_contrib_Proposal": _proposal(1),
    "_contrib_ROIAlign": _regions(18, 108),
    "_contrib_SparseEmbedding": _embedding,
    "_contrib_bipartite_matching": lambda n: ([(odd(n / 10_000), 201, 25)], {}),
    "_contrib_box_decode": lambda n: ([(2, odd(n / 8), 4), _boxes(1, odd(n / 8), 4)], {}),
    "_contrib_box_encode": _box_encode,
    "_contrib_box_iou": lambda n: ([_boxes(count, 4) for count in _matrix(n)], {}),
    "_contrib_box_nms": lambda n: ([_boxes(odd(n / 10_000), 501, 6)], {}),
    "_contrib_ifft": lambda n: ([(_matrix(n / 2)[0], 2 * _matrix(n / 2)[1])], {}),
    "_contrib_quantized_conv": lambda n: ([_images(n, 21)], {}),
    "_contrib_quantized_embedding": _embedding,
    "_contrib_quantized_fully_connected": _fully_connected,
    "_eye": lambda n: ([], dict(zip("NM", _matrix(n), strict=True))),
    "_linspace": lambda n: ([], {"num": odd(n)}),
    "_sample_multinomial": lambda n: ([Input(_matrix(n), probabilities)], {}),
    "_sample_uniform": lambda n: (
        [Input((odd(n),), uniform, (low, low + 1)) for low in (0, 1)],
        {},
    ),
    "batch_take": lambda n: ([_matrix(n), _ids(_matrix(n)[:1], _matrix(n)[1], "int32")], {}),
    "broadcast_axis": lambda n: ([(1, odd(n / 357), 1)], {"axis": (0, 2), "size": (17, 21)}),
    "broadcast_to": lambda n: ([(1, odd(n / 357), 1)], {"shape": (17, 0, 21)}),
    "col2im": _col2im,
    "depth_to_space": lambda n: ([_images(n, 12)], {}),
    "dot": lambda n: ([_matrix(n / 2), _matrix(n / 2)[::-1]], {}),
    "focal_loss": _by_rows,
    "gather_nd": _gather,
    "pick": _by_rows,
    "reshape_like": lambda n: ([_matrix(n), _matrix(n)[::-1]], {}),
    "reverse": lambda n: ([(7, *_matrix(n / 7))], {"axis": (0, 2)}),
    "scatter_nd": _scatter,
    "slice": lambda n: ([(*_matrix(n / 7), 7)], {"end": (None, 0)}),
    "softmax_cross_entropy": _by_rows,
    "space_to_depth": lambda n: ([(3, 7, *(2 * side for side in _matrix(n / 84)))], {}),
    "take": _take,
    "where": lambda n: ([_ids(_matrix(n), 2), _matrix(n), _matrix(n)], {}),
}
