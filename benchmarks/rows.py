"""The work that is timed. Needs only NumPy, as each peer's environment imports it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

BRIDGE = "ophost from PyTorch"
CHAIN = 20  # calls in a row of the "calls" group, whose times are per call


@dataclass
class Row:
    label: str
    work: str
    op: str
    make_inputs: Callable
    params: dict = field(default_factory=dict)
    wrt: tuple = ()  # the inputs whose gradient is computed: the row is then forward plus backward
    flops: float = 0  # where arithmetic and not memory sets the limit
    agreement: float = 0.999  # the share of a peer's results that must match ours
    group: str = ""

    @property
    def key(self):
        return f"{self.group}: {self.label}"

    def inputs(self):
        arrays = self.make_inputs(np.random.default_rng(0))
        return [np.ascontiguousarray(x, "float32" if x.dtype.kind == "f" else None) for x in arrays]


def _trained(label, wrt):
    return f"{label}, train" if wrt else label


def _text(shape):
    return str(shape).replace(" ", "")


def _normal(*shapes):
    return lambda rng: [rng.normal(size=shape) for shape in shapes]


def _boxes(rng, count, height, width, smallest, largest):
    size = rng.uniform(smallest, largest, (count, 2))
    corner = rng.uniform(0, 1, (count, 2)) * (np.array([width, height]) - size)
    return np.hstack([corner, corner + size])


def _regions(rng, shape, count):
    height, width = shape[2] * 16, shape[3] * 16
    boxes = _boxes(rng, count, height, width, 32, min(height, width) / 2)
    return np.hstack([rng.integers(0, shape[0], (count, 1)), boxes])


def _ranges(*bounds):
    return [np.array([bound], "float32") for bound in bounds]


def call(label, mode, wrt=()):
    return Row(label, "16 floats", mode, _normal(16), wrt=wrt)


def box_nms(count, side=800, threshold=0.5):
    def inputs(rng):
        scores = (rng.permutation(count)[:, None] + 1) / count
        return [np.hstack([0 * scores, scores, _boxes(rng, count, side, side, 20, 200)])]

    work = f"{count} boxes in {side}², IoU {threshold}"
    return Row("box_nms", work, "box_nms", inputs, {"overlap_thresh": threshold})


def box_iou(left, right):
    def inputs(rng):
        return [_boxes(rng, count, 800, 800, 20, 200) for count in (left, right)]

    return Row("box_iou", f"{left} x {right}", "box_iou", inputs)


def bipartite_matching(shape):
    def inputs(rng):
        return [(rng.permutation(math.prod(shape)).reshape(shape) + 1) / math.prod(shape)]

    name = "bipartite_matching"
    return Row(name, _text(shape), name, inputs, {"threshold": 1e-12})


def roi_align(shape, count, size=7, samples=2, wrt=()):
    def inputs(rng):
        return [rng.normal(size=shape), _regions(rng, shape, count)]

    params = {"pooled_size": (size, size), "spatial_scale": 1 / 16, "sample_ratio": samples}
    work = f"{_text(shape)}, {count} regions, {size}x{size}, sample_ratio {samples}"
    return Row(_trained("ROIAlign", wrt), work, "ROIAlign", inputs, params, wrt)


def psroi_pooling(classes, size, extents, count):
    shape = (1, classes * size * size, *extents)

    def inputs(rng):
        # On the grid, where torchvision's rounding is MXNet's. Some bin edges still differ.
        return [rng.normal(size=shape), _regions(rng, shape, count) // 16 * 16 - [0, 0, 0, 1, 1]]

    params = {"spatial_scale": 1 / 16, "output_dim": classes, "pooled_size": size}
    work = f"{_text(shape)}, {count} regions, {size}x{size}"
    return Row("PSROIPooling", work, "PSROIPooling", inputs, params, agreement=0.8)


def deformable_psroi_pooling(classes, size, extents, count, samples=4):
    shape, name = (1, classes * size * size, *extents), "DeformablePSROIPooling"

    def inputs(rng):
        moves = rng.normal(size=(count, 2, size, size))
        return [rng.normal(size=shape), _regions(rng, shape, count), moves]

    params = {"spatial_scale": 1 / 16, "output_dim": classes, "trans_std": 0.1}
    params |= {"group_size": size, "pooled_size": size, "part_size": size}
    work = f"{_text(shape)}, {count} regions, {samples} samples"
    return Row(name, work, name, inputs, params | {"sample_per_part": samples})


def deformable_convolution(shape, filters, wrt=()):
    batch, channels, height, width = shape

    def inputs(rng):
        # MXNet and its peers treat the border differently, so it is zero here.
        data = np.zeros(shape)
        data[..., 1:-1, 1:-1] = rng.normal(size=(batch, channels, height - 2, width - 2))
        weight = rng.normal(size=(filters, channels, 3, 3)) / math.sqrt(9 * channels)
        return [data, rng.normal(size=(batch, 18, height, width)), weight, rng.normal(size=filters)]

    name, params = "DeformableConvolution", {"kernel": (3, 3), "pad": (1, 1), "num_filter": filters}
    flops = 2 * math.prod(shape) * filters * 9 * (3 if wrt else 1)
    work = f"{_text(shape)}, {filters} filters 3x3"
    # The gradients at the border differ all the same.
    return Row(_trained(name, wrt), work, name, inputs, params, wrt, flops, 0.5 if wrt else 0.999)


def multibox_prior(height, width):
    params = {"sizes": (0.1, 0.141), "ratios": (1, 2, 0.5)}
    name, work = "MultiBoxPrior", f"{height}x{width}, 4 anchors"
    return Row(name, work, name, _normal((1, 1, height, width)), params)


def multibox_target(batch, anchors, truths, classes):
    def inputs(rng):
        boxes = _boxes(rng, batch * truths, 1, 1, 0.1, 0.5).reshape(batch, truths, 4)
        labels = np.concatenate([rng.integers(0, classes - 1, (batch, truths, 1)), boxes], 2)
        scores = rng.normal(size=(batch, classes, anchors))
        return [_boxes(rng, anchors, 1, 1, 0.05, 0.6)[None], labels, scores]

    work = f"{batch} images, {anchors} anchors, {truths} truths, {classes} classes, mining 3"
    return Row("MultiBoxTarget", work, "MultiBoxTarget", inputs, {"negative_mining_ratio": 3})


def multibox_detection(batch, anchors, classes, top):
    def inputs(rng):
        scores = np.exp(2 * rng.normal(size=(batch, classes, anchors)))
        moves = rng.normal(size=(batch, 4 * anchors))
        boxes = _boxes(rng, anchors, 1, 1, 0.05, 0.6)[None]
        return [scores / scores.sum(axis=1, keepdims=True), moves, boxes]

    name, work = "MultiBoxDetection", f"{batch} images, {anchors} anchors, {classes} classes"
    return Row(name, f"{work}, top {top}", name, inputs, {"nms_topk": top})


def proposal(height, width, **params):
    def inputs(rng):
        scores = rng.permutation(24 * height * width).reshape(1, 24, height, width)
        moves = 0.2 * rng.normal(size=(1, 48, height, width))
        return [scores / scores.size, moves, np.array([[16.0 * height, 16 * width, 1]])]

    kept = params.get("rpn_post_nms_top_n", 300)
    return Row("Proposal", f"{height}x{width}, {kept} kept", "Proposal", inputs, params)


def ctc_loss(frames, batch, letters, labels):
    def inputs(rng):
        words = rng.integers(1, letters, (batch, labels)).astype("float32")
        return [rng.normal(size=(frames, batch, letters)), words]

    work = f"T {frames}, N {batch}, {letters} letters, {labels} labels"
    return Row("CTCLoss, train", work, "CTCLoss", inputs, wrt=(0,))


def pooling(kind, shape, size=3, stride=2, pad=1, wrt=()):
    params = {"kernel": (size,) * 2, "stride": (stride,) * 2, "pad": (pad,) * 2, "pool_type": kind}
    work = f"{_text(shape)}, {size}x{size}/{stride}, pad {pad}"
    return Row(_trained(f"Pooling {kind}", wrt), work, "Pooling", _normal(shape), params, wrt)


def adaptive_pooling(shape, size):
    name, work = "AdaptiveAvgPooling2D", f"{_text(shape)} to {size}x{size}"
    return Row(name, work, name, _normal(shape), {"output_size": (size, size)})


def resize(shape, height, width):
    name, work = "BilinearResize2D", f"{_text(shape)} to {height}x{width}"
    return Row(name, work, name, _normal(shape), {"height": height, "width": width})


def im2col(shape, size=3, stride=1, pad=1, wrt=()):
    params = {"kernel": (size, size), "stride": (stride, stride), "pad": (pad, pad)}
    work = f"{_text(shape)}, {size}x{size}/{stride}, pad {pad}"
    return Row(_trained("im2col", wrt), work, "im2col", _normal(shape), params, wrt)


def sync_batch_norm(shape):
    def inputs(rng):
        return [*_normal(shape, shape[1], shape[1])(rng), np.zeros(shape[1]), np.ones(shape[1])]

    params = {"key": f"layer{shape}", "fix_gamma": False, "ndev": 1}
    return Row("SyncBatchNorm, train", _text(shape), "SyncBatchNorm", inputs, params, (0, 1, 2))


def quantize(shape):
    def inputs(rng):
        return [rng.uniform(-3, 3, shape), *_ranges(-3, 3)]

    return Row("quantize", f"{_text(shape)} to int8", "quantize", inputs, {"out_type": "int8"})


def _quantized(data_shape, weight_shape):
    # As in a trained network: the activations follow a ReLU, and the weights are bell-shaped.
    def inputs(rng):
        data = np.clip(rng.normal(0, 64, data_shape), 0, 255).astype("uint8")
        weight = np.clip(rng.normal(0, 32, weight_shape), -127, 127).astype("int8")
        return [data, weight, *_ranges(0, 4, -1, 1)]

    return inputs


def quantized_fully_connected(batch, width, hidden):
    name, inputs = "quantized_fully_connected", _quantized((batch, width), (hidden, width))
    params = {"num_hidden": hidden, "no_bias": True}
    return Row(
        name, f"{batch} x {width} x {hidden}, uint8 by int8", name, inputs, params, agreement=0.95
    )


def quantized_conv(shape, filters, size=3):
    name, inputs = "quantized_conv", _quantized(shape, (filters, shape[1], size, size))
    params = {
        "kernel": (size,) * 2,
        "pad": (size // 2,) * 2,
        "num_filter": filters,
        "no_bias": True,
    }
    work = f"{_text(shape)}, {filters} filters {size}x{size}"
    return Row(name, work, name, inputs, params, agreement=0.95)


def fft(shape):
    return Row("fft", _text(shape), "fft", _normal(shape))


def count_sketch(shape, size):
    def inputs(rng):
        places = rng.integers(0, size, (1, shape[1])).astype("float32")
        return [rng.normal(size=shape), places, rng.choice([-1.0, 1.0], (1, shape[1]))]

    work = f"{_text(shape)} to {size}"
    return Row("count_sketch", work, "count_sketch", inputs, {"out_dim": size})


def quadratic(shape, wrt=()):
    params = {"a": 0.5, "b": 2.0, "c": -1.0}
    return Row(_trained("quadratic", wrt), _text(shape), "quadratic", _normal(shape), params, wrt)


def convolution(label, shape, filters, size, groups=1, wrt=()):
    weight = (filters, shape[1] // groups, size, size)
    params = {"kernel": (size,) * 2, "pad": (size // 2,) * 2, "num_filter": filters}
    flops = 2 * math.prod(shape) // shape[1] * math.prod(weight) * (3 if wrt else 1)
    work, inputs = f"{_text(shape)}, {filters} filters", _normal(shape, weight, filters)
    params["num_group"] = groups
    return Row(_trained(label, wrt), work, "Convolution", inputs, params, wrt, flops)


def network(label, name, shape, wrt=()):
    params = {"name": name, "shape": shape}
    # A ReLU whose input rounds to the other side of 0 changes a whole filter's gradient.
    agreement = 0.99 if wrt else 0.999
    return Row(_trained(label, wrt), _text(shape), "network", None, params, wrt, 0, agreement)


GROUPS = {
    "calls": [
        call("eager", "eager call"),
        call("eager, train", "eager call", wrt=(0,)),
        call("bound graph, train", "bound graph", wrt=(0,)),
    ],
    "specialist": [
        box_nms(6000),
        box_iou(2000, 500),
        bipartite_matching((8, 500, 50)),
        roi_align((1, 256, 50, 50), 300),
        roi_align((1, 256, 50, 50), 300, wrt=(0,)),
        psroi_pooling(21, 7, (38, 50), 300),
        deformable_psroi_pooling(21, 7, (38, 50), 128),
        deformable_convolution((1, 128, 38, 50), 128),
        deformable_convolution((1, 128, 38, 50), 128, wrt=(0, 1, 2, 3)),
        multibox_prior(38, 38),
        multibox_target(8, 8732, 16, 21),
        multibox_detection(4, 8732, 21, 400),
        proposal(38, 50),
        ctc_loss(200, 32, 29, 40),
        pooling("max", (8, 64, 112, 112)),
        pooling("max", (8, 64, 112, 112), wrt=(0,)),
        pooling("avg", (8, 64, 112, 112)),
        adaptive_pooling((4, 512, 60, 60), 6),
        resize((2, 64, 60, 60), 240, 240),
        im2col((4, 64, 56, 56)),
        sync_batch_norm((16, 64, 56, 56)),
        quantize((8, 64, 56, 56)),
        quantized_fully_connected(64, 1024, 1024),
        quantized_conv((4, 64, 56, 56), 64),
        fft((512, 1024)),
        count_sketch((1024, 512), 8000),
        quadratic((2048, 1024)),
    ],
    "second": [
        box_nms(2311, side=1333, threshold=0.7),
        box_iou(8732, 37),
        bipartite_matching((3, 101, 217)),
        roi_align((2, 97, 25, 42), 77, size=14, samples=-1),
        roi_align((2, 97, 25, 42), 77, size=14, samples=-1, wrt=(0,)),
        psroi_pooling(10, 5, (45, 61), 117),
        deformable_psroi_pooling(9, 3, (29, 41), 211, samples=2),
        deformable_convolution((3, 45, 27, 33), 70),
        deformable_convolution((3, 45, 27, 33), 70, wrt=(0, 1, 2, 3)),
        multibox_prior(75, 101),
        multibox_target(3, 24564, 7, 81),
        multibox_detection(1, 24564, 81, 200),
        proposal(57, 83, rpn_post_nms_top_n=1000, rpn_pre_nms_top_n=12000),
        ctc_loss(77, 5, 1001, 13),
        pooling("max", (3, 37, 55, 71), size=2, pad=0),
        pooling("max", (3, 37, 55, 71), size=2, pad=0, wrt=(0,)),
        pooling("avg", (2, 192, 35, 35), stride=1),
        adaptive_pooling((3, 130, 33, 47), 7),
        resize((1, 19, 129, 257), 97, 513),
        im2col((3, 17, 61, 75), size=5, stride=2, pad=2),
        sync_batch_norm((7, 200, 13, 17)),
        quantize((3, 33, 101, 77)),
        quantized_fully_connected(13, 777, 1001),
        quantized_conv((1, 100, 27, 31), 150),
        fft((301, 360)),
        count_sketch((333, 2048), 1001),
        quadratic((777, 1301)),
    ],
    "training": [
        pooling("avg", (8, 64, 112, 112), wrt=(0,)),
        im2col((4, 64, 56, 56), wrt=(0,)),
        quadratic((2048, 1024), wrt=(0,)),
    ],
    "small": [
        box_nms(10),
        box_iou(10, 10),
        bipartite_matching((1, 10, 4)),
        roi_align((1, 256, 50, 50), 1),
        roi_align((1, 256, 50, 50), 1, wrt=(0,)),
        psroi_pooling(21, 7, (38, 50), 1),
        deformable_psroi_pooling(21, 7, (38, 50), 1),
        deformable_convolution((1, 8, 7, 9), 8),
        deformable_convolution((1, 8, 7, 9), 8, wrt=(0, 1, 2, 3)),
        multibox_prior(1, 1),
        multibox_target(1, 10, 2, 3),
        multibox_detection(1, 10, 3, 5),
        proposal(4, 5, rpn_post_nms_top_n=10),
        ctc_loss(10, 1, 5, 3),
        pooling("max", (1, 4, 8, 8)),
        pooling("max", (1, 4, 8, 8), wrt=(0,)),
        pooling("avg", (1, 4, 8, 8)),
        adaptive_pooling((1, 4, 8, 8), 3),
        resize((1, 3, 8, 8), 16, 16),
        im2col((1, 4, 8, 8)),
        sync_batch_norm((2, 4, 8, 8)),
        quantize((1, 4, 8, 8)),
        quantized_fully_connected(1, 64, 16),
        quantized_conv((1, 8, 8, 8), 8),
        fft((1, 64)),
        count_sketch((1, 16), 8),
        quadratic((4, 4)),
    ],
    "elementwise": [Row("GELU", "4M floats", "gelu", _normal(4 << 20))],
    "dense": [
        convolution("Convolution 3x3", (4, 64, 56, 56), 64, 3),
        convolution("Convolution 3x3", (4, 64, 56, 56), 64, 3, wrt=(0, 1, 2)),
        convolution("Convolution 1x1", (4, 256, 56, 56), 64, 1),
        convolution("Convolution, depthwise", (4, 128, 56, 56), 128, 3, groups=128),
        Row("softmax", "(256,1000)", "softmax", _normal((256, 1000))),
    ],
    "other dense": [
        convolution("Convolution 3x3", (3, 45, 37, 29), 70, 3),
        convolution("Convolution 3x3", (3, 45, 37, 29), 70, 3, wrt=(0, 1, 2)),
        convolution("Convolution 3x3, deep", (1, 384, 13, 13), 256, 3),
        convolution("Convolution 5x5", (2, 24, 41, 53), 40, 5),
        convolution("Convolution 1x1", (2, 144, 27, 31), 200, 1),
        convolution("Convolution, depthwise", (2, 240, 29, 27), 240, 5, groups=240),
        Row("softmax", "(3001,81)", "softmax", _normal((3001, 81))),
    ],
    "networks": [
        network("ResNet-18", "resnet18", (1, 3, 224, 224)),
        network("MobileNet v1", "mobilenet", (1, 3, 224, 224)),
        network("ResNet-18", "resnet18", (16, 3, 112, 112), wrt=("weights",)),
    ],
}

ROWS = {}
for _group, _rows in GROUPS.items():
    for _row in _rows:
        _row.group = _group
        ROWS[_row.key] = _row


def head_gradient(shape):
    return np.random.default_rng(1).normal(size=shape).astype("float32")
