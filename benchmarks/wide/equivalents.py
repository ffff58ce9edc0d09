"""What NumPy and PyTorch call each operator: a function of the inputs and MXNet's parameters.

A function that lacks one of a row's parameters refuses the call, and so stays out of that row.
"""

import operator

import numpy as np

_UNARY = """abs arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh exp expm1 fix floor log
    log10 log1p log2 negative ones_like reciprocal sign sin sinh sqrt square tan tanh trunc
    zeros_like""".split()  # noqa: SIM905
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_ARITHMETIC |= {"div": operator.truediv, "mod": operator.mod, "power": operator.pow}
_ARITHMETIC |= {"plus": operator.add, "minus": operator.sub}
_COMPARISONS = {"equal": operator.eq, "not_equal": operator.ne, "greater": operator.gt}
_COMPARISONS |= {"greater_equal": operator.ge, "lesser": operator.lt, "lesser_equal": operator.le}
_LOGIC = ("logical_and", "logical_or", "logical_xor")


def _shared(lib, cast, as_operand):
    """The operators that both spell alike. MXNet gives truth values in the inputs' dtype."""
    tests = _COMPARISONS | {name: getattr(lib, name) for name in _LOGIC}
    on_arrays = {name: getattr(lib, name) for name in ("maximum", "minimum", "hypot")}
    on_arrays |= {name: lambda x, y, f=f: cast(f(x, y), x.dtype) for name, f in tests.items()}
    table = {name: getattr(lib, name) for name in _UNARY}
    for name, f in (_ARITHMETIC | on_arrays).items():
        table |= dict.fromkeys((f"_{name}", f"elemwise_{name}", f"broadcast_{name}"), f)
    for name, f in _ARITHMETIC.items():
        table[f"_{name}_scalar"] = lambda x, scalar, f=f: f(x, scalar)
        table[f"_r{name}_scalar"] = lambda x, scalar, f=f: f(scalar, x)
    for name, f in on_arrays.items():
        table[f"_{name}_scalar"] = lambda x, scalar, f=f: f(x, as_operand(scalar, x.dtype))
    return table | {
        "Cast": lambda x, dtype: cast(x, getattr(lib, dtype)),
        "Concat": lambda *xs, num_args=0, dim=1: lib.concatenate(xs, dim),
        "_arange": lambda start, stop, step, repeat, dtype: lib.arange(
            start, stop, step, dtype=getattr(lib, dtype)
        ),
        "_contrib_quadratic": lambda x, a, b, c: (a * x + b) * x + c,
        "_full": lambda shape, value, dtype: lib.full(shape, value, dtype=getattr(lib, dtype)),
        "_ones": lambda shape, dtype: lib.ones(shape, dtype=getattr(lib, dtype)),
        "_zeros": lambda shape, dtype: lib.zeros(shape, dtype=getattr(lib, dtype)),
        "add_n": lambda *xs: sum(xs[1:], xs[0]),
        "argmax": lambda x, axis=None: x.argmax(axis),
        "argmax_channel": lambda x: x.argmax(1),
        "argmin": lambda x, axis=None: x.argmin(axis),
        "argsort": lambda x, axis=-1: x.argsort(axis),
        "batch_dot": operator.matmul,
        "clip": lambda x, a_min, a_max: lib.clip(x, a_min, a_max),
        "degrees": lib.rad2deg,
        "diag": lambda x, k=0: lib.diag(x, k),
        "dot": lambda x, y: lib.tensordot(x, y, 1),
        "logical_not": lambda x: cast(x == 0, x.dtype),
        "max": lambda x, axis=None: lib.amax(x, axis),
        "mean": lambda x, axis=None: x.mean(axis),
        "min": lambda x, axis=None: lib.amin(x, axis),
        "nansum": lambda x, axis=None: lib.nansum(x, axis),
        "norm": lambda x, axis=None: lib.linalg.norm(x, None, axis),
        "prod": lambda x, axis=None: x.prod() if axis is None else x.prod(axis),
        "radians": lib.deg2rad,
        "rint": lib.round,
        "stack": lambda *xs, axis=0: lib.stack(xs, axis),
        "sum": lambda x, axis=None: x.sum(axis),
        "tile": lambda x, reps: lib.tile(x, reps),
        "where": lambda condition, x, y: lib.where(condition != 0, x, y),
    }


def _movement(copy, indices):
    """Both would return views, but MXNet's operators return new arrays."""
    return {
        "BlockGrad": copy,
        "Flatten": lambda x: copy(x.reshape(len(x), -1)),
        "SwapAxis": lambda x, dim1=0, dim2=0: copy(x.swapaxes(dim1, dim2)),
        "_copy": copy,
        "gather_nd": lambda x, where: x[tuple(indices(where))],
        "reshape_like": lambda x, like: copy(x.reshape(like.shape)),
        "slice_axis": lambda x, axis, begin, end: copy(
            x[(slice(None),) * (axis % x.ndim) + (slice(begin, end),)]
        ),
        "squeeze": lambda x: copy(x.squeeze()),
    }


def of_numpy():
    rng = np.random.default_rng(0)

    def indices(x):
        return x.astype(np.intp)

    table = _shared(np, lambda x, dtype: x.astype(dtype), lambda scalar, dtype: scalar)
    return (
        table
        | _movement(np.ndarray.copy, indices)
        | {
            "Embedding": lambda ids, weight, **_: weight.take(indices(ids), 0),
            "_random_exponential": lambda shape, dtype: rng.standard_exponential(shape, dtype),
            "_random_normal": lambda shape, dtype: rng.standard_normal(shape, dtype),
            "_random_uniform": lambda shape, dtype: rng.random(shape, dtype),
            "_shuffle": rng.permutation,
            "broadcast_like": lambda x, like: np.broadcast_to(x, like.shape).copy(),
            "cbrt": np.cbrt,
            "expand_dims": lambda x, axis: np.expand_dims(x, axis).copy(),
            "nanprod": np.nanprod,
            "relu": lambda x: np.maximum(x, 0),
            "repeat": np.repeat,
            "reverse": lambda x, axis: np.flip(x, axis).copy(),
            "slice": lambda x, begin, end, step: x[tuple(map(slice, begin, end, step))].copy(),
            "sort": np.sort,
            "take": lambda x, ids, axis=0: x.take(indices(ids), axis, mode="clip"),
            "transpose": lambda x, axes=None: x.transpose(axes).copy(),
        }
    )


def of_torch():
    import torch
    from torch.nn import functional

    def copy(x):
        return x.clone(memory_format=torch.contiguous_format)

    def convolution(f):
        return lambda x, weight, bias, stride, dilate, pad, num_group, **_: f(
            x, weight, bias, stride=stride, padding=pad, dilation=dilate, groups=num_group
        )

    def batch_norm(x, gamma, beta, mean, var, **_):
        return functional.batch_norm(x, mean, var, gamma, beta, x.requires_grad, eps=1e-3)

    activations = {"relu": torch.relu, "tanh": torch.tanh, "softrelu": functional.softplus}
    pools = {"max": functional.max_pool2d, "avg": functional.avg_pool2d}
    same_name = ("erf", "erfinv", "relu", "rsqrt", "sigmoid")
    table = _shared(torch, torch.Tensor.to, lambda scalar, dtype: torch.tensor(scalar, dtype=dtype))
    table |= _movement(copy, torch.Tensor.long) | {name: getattr(torch, name) for name in same_name}
    return table | {
        "Activation": lambda x, act_type: activations[act_type](x),
        "BatchNorm": batch_norm,
        "BilinearSampler": lambda x, grid: functional.grid_sample(
            x, grid.permute(0, 2, 3, 1), align_corners=True
        ),
        "Convolution": convolution(functional.conv2d),
        "Deconvolution": convolution(functional.conv_transpose2d),
        "Dropout": lambda x, p: functional.dropout(x, p) if x.requires_grad else copy(x),
        "Embedding": lambda ids, weight, **_: functional.embedding(ids.long(), weight),
        "FullyConnected": lambda x, weight, bias, **_: functional.linear(
            x.flatten(1), weight, bias
        ),
        "InstanceNorm": lambda x, gamma, beta: functional.instance_norm(
            x, weight=gamma, bias=beta, eps=1e-3
        ),
        "LRN": lambda x, nsize, alpha, beta: functional.local_response_norm(
            x, nsize, alpha, beta, 2
        ),
        "LayerNorm": lambda x, gamma, beta: functional.layer_norm(x, gamma.shape, gamma, beta),
        "LeakyReLU": lambda x, act_type, slope: functional.leaky_relu(x, slope),
        "Pad": lambda x, mode, pad_width: functional.pad(x, pad_width[6:] + pad_width[4:6], mode),
        "Pooling": lambda x, kernel, stride, pad, pool_type: pools[pool_type](
            x, kernel, stride, pad
        ),
        "UpSampling": lambda x, sample_type, scale: functional.interpolate(x, scale_factor=scale),
        "_contrib_AdaptiveAvgPooling2D": functional.adaptive_avg_pool2d,
        "_contrib_BilinearResize2D": lambda x, height, width: functional.interpolate(
            x, (height, width), mode="bilinear", align_corners=True
        ),
        "_contrib_SyncBatchNorm": batch_norm,
        "_contrib_fft": lambda x: torch.view_as_real(torch.fft.fft(x)),
        "_random_normal": lambda shape, dtype: torch.randn(shape, dtype=getattr(torch, dtype)),
        "_random_uniform": lambda shape, dtype: torch.rand(shape, dtype=getattr(torch, dtype)),
        "broadcast_like": lambda x, like: copy(x.expand_as(like)),
        "expand_dims": lambda x, axis: copy(x.unsqueeze(axis)),
        "gammaln": torch.lgamma,
        "im2col": lambda x, kernel, pad: functional.unfold(x, kernel, padding=pad),
        "log_softmax": lambda x, axis=-1: x.log_softmax(axis),
        "pick": lambda x, index, axis, keepdims: x.gather(axis, index.long().unsqueeze(axis)),
        "repeat": lambda x, repeats: x.repeat_interleave(repeats),
        "reverse": lambda x, axis: x.flip(axis),
        "smooth_l1": lambda x: functional.smooth_l1_loss(x, torch.zeros_like(x), reduction="none"),
        "softmax": lambda x, axis=-1: x.softmax(axis),
        "softmax_cross_entropy": lambda x, y: functional.cross_entropy(
            x, y.long(), reduction="sum"
        ),
        "softmin": lambda x, axis=-1: functional.softmin(x, axis),
        "softsign": functional.softsign,
        "sort": lambda x, axis=-1: x.sort(axis).values,
        "take": lambda x, ids, axis=0: x.index_select(axis, ids.long().ravel()),
        "topk": lambda x, k=1: x.topk(k).indices,
        "transpose": lambda x, axes=None: copy(x.permute(axes or tuple(reversed(range(x.ndim))))),
    }
