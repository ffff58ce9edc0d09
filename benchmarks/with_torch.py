"""The rows for PyTorch and torchvision."""

import torch
import torch.nn.functional as F
from torchvision import ops

import described
from rows import CHAIN, head_gradient


def _double(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 2)


_custom_op = torch.library.custom_op("bench::double", _double, mutates_args=())
_custom_op.register_autograd(lambda ctx, grad: _double(grad))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.numpy() * 2)

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.numpy() * 2)


def chain_of(op):
    def run(params, x):
        for _ in range(CHAIN):
            x = op(x)
        return x

    return run


def _nms(p, data):
    scores = data[:, 1]
    return scores[ops.nms(data[:, 2:], scores, p["overlap_thresh"])]


def _ctc(p, data, label):
    frames, batch, _ = data.shape
    lengths = [frames] * batch, [label.shape[1]] * batch
    return F.ctc_loss(data.log_softmax(2), label.long(), *lengths, reduction="none")


def _pool(p, x):
    pool = F.max_pool2d if p["pool_type"] == "max" else F.avg_pool2d
    return pool(x, p["kernel"], p["stride"], p["pad"])


def _sketch(p, data, places, signs):
    return torch.zeros(len(data), p["out_dim"]).index_add_(1, places[0].long(), data * signs)


OPS = {
    "box_nms": _nms,
    "box_iou": lambda p, a, b: ops.box_iou(a, b),
    "ROIAlign": lambda p, x, rois: ops.roi_align(
        x, rois, p["pooled_size"], p["spatial_scale"], p["sample_ratio"]
    ),
    "PSROIPooling": lambda p, x, rois: ops.ps_roi_pool(
        x, rois, p["pooled_size"], p["spatial_scale"]
    ),
    "DeformableConvolution": lambda p, *arrays: ops.deform_conv2d(*arrays, padding=p["pad"]),
    "CTCLoss": _ctc,
    "Pooling": _pool,
    "AdaptiveAvgPooling2D": lambda p, x: F.adaptive_avg_pool2d(x, p["output_size"]),
    "BilinearResize2D": lambda p, x: F.interpolate(
        x, (p["height"], p["width"]), mode="bilinear", align_corners=True
    ),
    "im2col": lambda p, x: F.unfold(x, p["kernel"], padding=p["pad"], stride=p["stride"]),
    "SyncBatchNorm": lambda p, x, gamma, beta, mean, var: F.batch_norm(
        x, mean, var, gamma, beta, training=True, eps=1e-3
    ),
    "quantize": lambda p, x, low, high: torch.quantize_per_tensor(x, 3 / 127, 0, torch.qint8),
    "fft": lambda p, x: torch.view_as_real(torch.fft.fft(x)),
    "count_sketch": _sketch,
    "quadratic": lambda p, x: (
        (x * p["a"]).add_(p["b"]).mul(x).add_(p["c"])
        if x.requires_grad
        else (x * p["a"]).add_(p["b"]).mul_(x).add_(p["c"])
    ),
    "Convolution": lambda p, *arrays: F.conv2d(*arrays, padding=p["pad"], groups=p["num_group"]),
    "softmax": lambda p, x: x.softmax(-1),
}
_FASTER_CHANNELS_LAST = ("Convolution",)


def forms(row, library, folder):
    if row.group == "calls":
        yield "torch.library.custom_op", *timed_form(row, chain_of(_custom_op), False)
        yield "autograd.Function", *timed_form(row, chain_of(_Function.apply), False)
    elif row.op == "network":
        yield library, *_network(row, folder)
    elif row.op in OPS:
        yield library, *timed_form(row, OPS[row.op], not row.wrt)


def _network(row, folder):
    layers, arrays = described.read(folder, row)
    arrays = {name: torch.from_numpy(x) for name, x in arrays.items()}
    for name, x in arrays.items():
        arrays[name] = x.to(memory_format=torch.channels_last) if x.ndim == 4 else x
    is_train = bool(row.wrt)
    learnt = [x for name, x in arrays.items() if name.endswith(("weight", "gamma", "beta"))]
    for array in learnt:
        array.requires_grad_(is_train)
    ops = {
        "Convolution": lambda p, x, w: F.conv2d(
            x, w, None, p["stride"], p["pad"], 1, p["num_group"]
        ),
        "BatchNorm": lambda p, x, gamma, beta, mean, var: F.batch_norm(
            x, mean, var, gamma, beta, is_train, eps=p["eps"]
        ),
        "Activation": lambda p, x: x.relu_(),
        "elemwise_add": lambda p, x, y: x.add_(y),
        "Pooling": lambda p, x: F.adaptive_avg_pool2d(x, 1) if "global_pool" in p else _pool(p, x),
    }
    last_use = {source: name for _, name, sources, _ in layers for source in sources}

    def forward():
        values = dict(arrays)
        for op, name, sources, params in layers:
            inputs = [values.pop(s) if last_use[s] == name else values[s] for s in sources]
            output = values[name] = ops[op](params, *inputs)
        return [output]

    def train():
        for array in learnt:
            array.grad = None
        (output,) = forward()
        output.backward(head)
        return output, arrays[described.COMPARED].grad

    torch.set_grad_enabled(True)
    head = torch.from_numpy(head_gradient(forward()[0].shape))
    run = train if is_train else torch.inference_mode()(forward)
    return run, lambda outputs: [x.detach().numpy() for x in outputs]


def timed_form(row, op, inference):
    inputs = [torch.from_numpy(x) for x in row.inputs()]
    if row.op in _FASTER_CHANNELS_LAST:
        inputs = [x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    params, wrt = row.params, [inputs[index].requires_grad_() for index in row.wrt]
    head = torch.from_numpy(head_gradient(op(params, *inputs).shape)) if wrt else None
    # Set for the whole row, as entering a mode for each call would be timed too.
    torch.set_grad_enabled(not inference)

    def train():
        for array in wrt:
            array.grad = None
        output = op(params, *inputs)
        output.backward(head)
        return output

    def to_arrays(output):
        output = output.int_repr() if output.is_quantized else output.detach()
        return [x.numpy() for x in (output, *(array.grad for array in wrt))]

    return train if wrt else lambda: op(params, *inputs), to_arrays
