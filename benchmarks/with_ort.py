"""The rows for ONNX Runtime, each as a model whose weights are constants."""

import os

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import described


def _pads(p):
    return [*p["pad"], *p["pad"]]


def _nms(p, data):
    feeds = {"boxes": data[None, :, 2:].copy(), "scores": data[None, None, :, 1].copy()}
    constants = {"most": np.array([len(data)]), "iou": np.float32([p["overlap_thresh"]])}
    return "NonMaxSuppression", feeds, constants, {}


def _roi_align(p, x, rois):
    feeds = {"x": x, "rois": rois[:, 1:].copy(), "images": rois[:, 0].astype(np.int64)}
    height, width = p["pooled_size"]
    options = {
        "output_height": height,
        "output_width": width,
        "sampling_ratio": max(p["sample_ratio"], 0),
    }
    options |= {"spatial_scale": p["spatial_scale"]}
    return "RoiAlign", feeds, {}, options | {"coordinate_transformation_mode": "output_half_pixel"}


def _pool(p, x):
    options = {"kernel_shape": p["kernel"], "strides": p["stride"], "pads": _pads(p)}
    if p["pool_type"] == "max":
        return "MaxPool", {"x": x}, {}, options
    return "AveragePool", {"x": x}, {}, options | {"count_include_pad": 1}


def _resize(p, x):
    sizes = np.array([*x.shape[:2], p["height"], p["width"]])
    options = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    return "Resize", {"x": x}, {"sizes": sizes}, options, ["x", "", "", "sizes"]


def _deformable(p, x, offset, weight, bias):
    feeds, constants = {"x": x, "offset": offset}, {"weight": weight, "bias": bias}
    return "DeformConv", feeds, constants, {"pads": _pads(p)}, ["x", "weight", "offset", "bias"]


OPS = {
    "box_nms": _nms,
    "ROIAlign": _roi_align,
    "DeformableConvolution": _deformable,
    "Pooling": _pool,
    "BilinearResize2D": _resize,
    "quantize": lambda p, x, low, high: (
        "QuantizeLinear",
        {"x": x},
        {"scale": np.array(high[0] / 127, "float32"), "zero": np.array(0, "int8")},
        {},
    ),
    "quantized_fully_connected": lambda p, x, w, *ranges: (
        "MatMulInteger",
        {"x": x},
        {"w": w.T},
        {},
    ),
    "quantized_conv": lambda p, x, w, *ranges: (
        "ConvInteger",
        {"x": x},
        {"w": w},
        {"pads": _pads(p)},
    ),
    "Convolution": lambda p, x, w, b: (
        "Conv",
        {"x": x},
        {"w": w, "b": b},
        {"pads": _pads(p), "group": p["num_group"]},
    ),
    "softmax": lambda p, x: ("Softmax", {"x": x}, {}, {}),
}


def _session(op_type, feeds, constants, options, order=None, exact=False):
    node = helper.make_node(op_type, order or [*feeds, *constants], ["y"], **options)
    return _graph_session([node], feeds, constants, exact)


def _network(row, folder):
    layers, constants = described.read(folder, row)
    kinds = {
        "Convolution": lambda p: (
            "Conv",
            {"pads": _pads(p), "strides": p["stride"], "group": p["num_group"]},
        ),
        "BatchNorm": lambda p: ("BatchNormalization", {"epsilon": p["eps"]}),
        "Activation": lambda p: ("Relu", {}),
        "elemwise_add": lambda p: ("Add", {}),
        "Pooling": lambda p: ("GlobalAveragePool", {}) if "global_pool" in p else _pool(p, 0)[::3],
    }
    nodes = []
    for op, name, sources, params in layers:
        op_type, options = kinds[op](params)
        output = "y" if name == layers[-1][1] else name
        nodes.append(helper.make_node(op_type, sources, [output], **options))
    return _graph_session(nodes, {"data": constants.pop("data")}, constants)


def _graph_session(nodes, feeds, constants, exact=False):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    weights = [numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(
        nodes, "row", inputs, [helper.make_empty_tensor_value_info("y")], weights
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = os.cpu_count()
    settings.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    return onnxruntime.InferenceSession(model.SerializeToString(), settings), feeds


def forms(row, library, folder):
    if row.op == "network" and not row.wrt:
        session, feeds = _network(row, folder)
        yield library, lambda: session.run(["y"], feeds), list
    if row.op not in OPS or row.wrt:
        return
    inputs = row.inputs()
    session, feeds = _session(*OPS[row.op](row.params, *inputs))

    def to_arrays(outputs):
        return [inputs[0][outputs[0][:, 2], 1]] if row.op == "box_nms" else outputs

    yield library, lambda: session.run(["y"], feeds), to_arrays
    if row.op == "quantized_fully_connected":  # without VNNI, its default sums can saturate
        exact, _ = _session(*OPS[row.op](row.params, *inputs), exact=True)
        yield f"{library}, exact", lambda: exact.run(["y"], feeds), to_arrays
