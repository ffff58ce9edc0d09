"""The rules of `updates` on whole arrays, for any device. The CPU has them as single loops."""

from typing import Any

import numpy as np

from ophost import Array, Call, Kernel


def _clipped(values: Array, limit: float) -> Any:
    return values.clip(-limit, limit) if limit >= 0 else values


def _step(op: Any, weight: Array, grad: Array) -> Any:
    return op.lr * (_clipped(op.rescale_grad * grad, op.clip_gradient) + op.wd * weight)


def _slope(op: Any, weight: Array, grad: Array) -> Any:
    return _clipped(op.rescale_grad * grad + op.wd * weight, op.clip_gradient)


def sgd_update(op: Any, weight: Array, grad: Array, *, call: Call) -> Any:
    return np.subtract(weight, _step(op, weight, grad), out=call.output())


def sgd_mom_update(op: Any, weight: Array, grad: Array, mom: Array, *, call: Call) -> Any:
    np.subtract(op.momentum * mom, _step(op, weight, grad), out=mom)
    return np.add(weight, mom, out=call.output())


def nag_mom_update(op: Any, weight: Array, grad: Array, mom: Array, *, call: Call) -> Any:
    step = _step(op, weight, grad)
    np.subtract(op.momentum * mom, step, out=mom)
    return np.add(weight, op.momentum * mom - step, out=call.output())


def adam_update(op: Any, weight: Array, grad: Array, mean: Array, var: Array, *, call: Call) -> Any:
    slope = _slope(op, weight, grad)
    np.add(op.beta1 * mean, (1 - op.beta1) * slope, out=mean)
    np.add(op.beta2 * var, (1 - op.beta2) * slope * slope, out=var)
    return np.subtract(weight, op.lr * mean / (np.sqrt(var) + op.epsilon), out=call.output())


def rmsprop_update(op: Any, weight: Array, grad: Array, n: Array) -> Any:
    slope = _slope(op, weight, grad)
    np.add(op.gamma1 * n, (1 - op.gamma1) * slope * slope, out=n)
    return _clipped(weight - op.lr * slope / np.sqrt(n + op.epsilon), op.clip_weights)


def adagrad_update(op: Any, weight: Array, grad: Array, history: Array) -> Any:
    slope = _clipped(op.rescale_grad * grad, op.clip_gradient)
    np.add(history, slope * slope, out=history)
    return weight - op.lr * (slope / np.sqrt(history + op.epsilon) + op.wd * weight)


_RULES: list[Any] = [
    sgd_update,
    sgd_mom_update,
    nag_mom_update,
    adam_update,
    rmsprop_update,
    adagrad_update,
]
KERNELS = [Kernel(rule.__name__, rule, device="*") for rule in _RULES]
