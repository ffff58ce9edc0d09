"""One step of an optimizer, as a single pass over the weight, its gradient and its states."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from ophost import (
    FLOATS,
    Array,
    ArrayOp,
    Call,
    Param,
    Sample,
    ShapeError,
    kernel,
    parallel_for,
    register,
)

_BLOCK = 4096

Numbers = tuple[float, ...]
Arrays = tuple[Array, ...]

LearningRate = Annotated[float, Param("The learning rate.", runtime=True)]
Momentum = Annotated[float, Param("The share of `mom` that each step keeps.", runtime=True)]
Decay = Annotated[float, Param("Weight decay: `wd * weight` joins the gradient.", runtime=True)]
Rescale = Annotated[float, Param("The gradient is multiplied by this first.", runtime=True)]
Clip = Annotated[
    float, Param("The largest magnitude of the gradient. Negative for no limit.", runtime=True)
]
Epsilon = Annotated[float, Param("Keeps the divisor away from zero.", runtime=True)]
Lazy = Annotated[bool, Param("Change only the rows that a row-sparse gradient stores.")]


def _in_blocks(rule: Any) -> Any:
    """A kernel that applies `rule` to every block of the arrays: weight, grad, out and states."""

    @kernel
    def whole(arrays: Arrays, numbers: Numbers) -> None:
        size = arrays[0].size
        parallel_for(rule, -(-size // _BLOCK), (arrays, numbers), work=size)

    return whole


@kernel(inline=True)
def _weight_and_grad(block: int, arrays: Arrays) -> tuple[Array, Array]:
    """A block of the output, holding the old weight to be updated in place, and its gradient."""
    start = block * _BLOCK
    old, new = arrays[0][start:], arrays[2][start : start + _BLOCK]
    # A rule that read `old` and wrote `new` would not vectorise in the usual case, `out=weight`.
    if old.ctypes.data != new.ctypes.data:
        for i in range(len(new)):
            new[i] = old[i]
    return new, arrays[1][start:]


@kernel(inline=True)
def _limit(like: Array, clip: float) -> Any:
    return like.dtype.type(clip if clip >= 0 else np.inf)


@kernel(inline=True)
def _clip(value: float, limit: float) -> float:
    """Written so that NaN stays NaN."""
    value = limit if value > limit else value
    return -limit if value < -limit else value


@kernel(inline=True)
def _common(like: Array, numbers: Numbers) -> Any:
    """The four numbers that every rule starts with, in the weight's dtype."""
    real = like.dtype.type
    return real(numbers[0]), real(numbers[1]), real(numbers[2]), _limit(like, numbers[3])


@kernel(fastmath={"contract"})
def _sgd(block: int, arrays: Arrays, numbers: Numbers) -> None:
    w, g = _weight_and_grad(block, arrays)
    lr, wd, rescale, limit = _common(w, numbers)
    for i in range(len(w)):
        w[i] -= lr * (_clip(rescale * g[i], limit) + wd * w[i])


@kernel(fastmath={"contract"})
def _sgd_mom(block: int, arrays: Arrays, numbers: Numbers) -> None:
    w, g = _weight_and_grad(block, arrays)
    lr, wd, rescale, limit = _common(w, numbers)
    mom, momentum = arrays[3][block * _BLOCK :], w.dtype.type(numbers[4])
    for i in range(len(w)):
        velocity = momentum * mom[i] - lr * (_clip(rescale * g[i], limit) + wd * w[i])
        w[i] += velocity
        mom[i] = velocity


@kernel(fastmath={"contract"})
def _nag_mom(block: int, arrays: Arrays, numbers: Numbers) -> None:
    w, g = _weight_and_grad(block, arrays)
    lr, wd, rescale, limit = _common(w, numbers)
    mom, momentum = arrays[3][block * _BLOCK :], w.dtype.type(numbers[4])
    for i in range(len(w)):
        step = lr * (_clip(rescale * g[i], limit) + wd * w[i])
        velocity = momentum * mom[i] - step
        w[i] += momentum * velocity - step
        mom[i] = velocity


@kernel(inline=True)
def _shares(like: Array, kept: float) -> Any:
    """The weights of the old and of the new value in a moving average."""
    return like.dtype.type(kept), like.dtype.type(1 - kept)


@kernel(fastmath={"contract"})
def _adam(block: int, arrays: Arrays, numbers: Numbers) -> None:
    w, g = _weight_and_grad(block, arrays)
    lr, wd, rescale, limit = _common(w, numbers)
    mean, var = arrays[3][block * _BLOCK :], arrays[4][block * _BLOCK :]
    epsilon = w.dtype.type(numbers[6])
    (old1, new1), (old2, new2) = _shares(w, numbers[4]), _shares(w, numbers[5])
    for i in range(len(w)):
        slope = _clip(rescale * g[i] + wd * w[i], limit)
        first, second = old1 * mean[i] + new1 * slope, old2 * var[i] + new2 * slope * slope
        w[i] -= lr * first / (np.sqrt(second) + epsilon)
        mean[i], var[i] = first, second


@kernel(fastmath={"contract"})
def _rmsprop(block: int, arrays: Arrays, numbers: Numbers) -> None:
    w, g = _weight_and_grad(block, arrays)
    lr, wd, rescale, limit = _common(w, numbers)
    n, (old, new) = arrays[3][block * _BLOCK :], _shares(w, numbers[4])
    epsilon, weight_limit = w.dtype.type(numbers[5]), _limit(w, numbers[6])
    for i in range(len(w)):
        slope = _clip(rescale * g[i] + wd * w[i], limit)
        square = old * n[i] + new * slope * slope
        w[i] = _clip(w[i] - lr * slope / np.sqrt(square + epsilon), weight_limit)
        n[i] = square


@kernel(fastmath={"contract"})
def _adagrad(block: int, arrays: Arrays, numbers: Numbers) -> None:
    w, g = _weight_and_grad(block, arrays)
    lr, wd, rescale, limit = _common(w, numbers)
    history, epsilon = arrays[3][block * _BLOCK :], w.dtype.type(numbers[4])
    for i in range(len(w)):
        slope = _clip(rescale * g[i], limit)
        total = history[i] + slope * slope
        w[i] -= lr * (slope / np.sqrt(total + epsilon) + wd * w[i])
        history[i] = total


class _Update(ArrayOp):
    """A subclass names its kernel, and the fields that this takes after the common four."""

    _step: Any
    _own_fields: tuple[str, ...] = ()

    arguments = ("weight", "grad")
    non_differentiable = ("weight", "grad")
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True
    inplace = (("weight", "output"),)

    def infer_shape(self, in_shape: Any) -> Any:
        weight = in_shape[0]
        return [weight, weight], [weight], [weight] * len(self.auxiliary_states)

    def infer_type(self, in_type: Any) -> Any:
        _, outputs, states = super().infer_type(in_type)
        return outputs * 2, outputs, states

    def forward(self, weight: Array, grad: Array, *states: Array, call: Call) -> Array:
        return self.apply(weight, grad, call.output(), *states)

    def apply(self, weight: Array, grad: Array, out: Array, *states: Array) -> Array:
        names = ("lr", "wd", "rescale_grad", "clip_gradient", *self._own_fields)
        numbers = tuple([getattr(self, name) for name in names])
        self._step(tuple([array.ravel() for array in (weight, grad, out, *states)]), numbers)
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        weight, grad = rng.normal(size=(2, 3, 5))
        states = list(rng.uniform(size=(len(cls.auxiliary_states), 3, 5)))
        numbers = {"lr": 0.1, "wd": 0.2, "rescale_grad": 1.5, "clip_gradient": 0.7}
        numbers |= dict.fromkeys(cls._own_fields, 0.6)
        yield Sample("defaults", [weight, grad, *states], {"lr": 0.1})
        yield Sample("every number", [weight, grad, *states], numbers)
        yield Sample("shapes differ", [weight, grad.T, *states], numbers, raises=ShapeError)


@register("sgd_update")
class SgdUpdate(_Update):
    """The weight after a step of gradient descent. Pass `out=weight` to update it in place.

    With `g = clip(rescale_grad * grad) + wd * weight`, the result is `weight - lr * g`.

    >>> weight = nd.array([1, 2])
    >>> nd.sgd_update(weight, nd.array([4, -4]), lr=0.25, out=weight).asnumpy().tolist()
    [0.0, 3.0]
    """

    lr: LearningRate
    wd: Decay = 0.0
    rescale_grad: Rescale = 1.0
    clip_gradient: Clip = -1.0
    lazy_update: Lazy = True
    _step = _in_blocks(_sgd)


class _MomentumUpdate(_Update):
    lr: LearningRate
    momentum: Momentum = 0.0
    wd: Decay = 0.0
    rescale_grad: Rescale = 1.0
    clip_gradient: Clip = -1.0
    auxiliary_states = ("mom",)
    _own_fields = ("momentum",)


@register("sgd_mom_update")
class SgdMomUpdate(_MomentumUpdate):
    """The weight after a step of gradient descent with momentum. Updates `mom` in place.

    With `g = clip(rescale_grad * grad) + wd * weight`, `mom` becomes `momentum * mom - lr * g`,
    and the result is `weight + mom`.

    >>> mom = nd.array([2])
    >>> weight = nd.sgd_mom_update(nd.array([10]), nd.array([4]), mom, lr=1, momentum=0.5)
    >>> weight.asnumpy().tolist(), mom.asnumpy().tolist()
    ([7.0], [-3.0])
    """

    lazy_update: Lazy = True
    _step = _in_blocks(_sgd_mom)


@register("nag_mom_update")
class NagMomUpdate(_MomentumUpdate):
    """The weight after a step with Nesterov's momentum. Updates `mom` in place.

    `g` and `mom` are those of `sgd_mom_update`. The result is `weight + momentum * mom - lr * g`.

    >>> mom = nd.array([2])
    >>> weight = nd.nag_mom_update(nd.array([10]), nd.array([4]), mom, lr=1, momentum=0.5)
    >>> weight.asnumpy().tolist(), mom.asnumpy().tolist()
    ([4.5], [-3.0])
    """

    _step = _in_blocks(_nag_mom)


@register("adam_update")
class AdamUpdate(_Update):
    """The weight after a step of Adam. Updates `mean` and `var` in place.

    They are moving averages of `g = clip(rescale_grad * grad + wd * weight)` and of its square.
    The result is `weight - lr * mean / (sqrt(var) + epsilon)`. There is no bias correction: the
    caller folds it into `lr`.

    >>> mean, var = nd.zeros(1), nd.zeros(1)
    >>> weight = nd.adam_update(nd.ones(1), nd.array([4]), mean, var, lr=3, beta1=0.5, beta2=0.75)
    >>> weight.asnumpy().tolist(), mean.asnumpy().tolist(), var.asnumpy().tolist()
    ([-2.0], [2.0], [4.0])
    """

    lr: LearningRate
    beta1: Annotated[float, Param("The share of `mean` that each step keeps.", runtime=True)] = 0.9
    beta2: Annotated[float, Param("The share of `var` that each step keeps.", runtime=True)] = 0.999
    epsilon: Epsilon = 1e-8
    wd: Decay = 0.0
    rescale_grad: Rescale = 1.0
    clip_gradient: Clip = -1.0
    lazy_update: Lazy = True
    auxiliary_states = ("mean", "var")
    _own_fields = ("beta1", "beta2", "epsilon")
    _step = _in_blocks(_adam)


@register("rmsprop_update")
class RmspropUpdate(_Update):
    """The weight after a step of RMSProp. Updates `n` in place.

    `n` is a moving average of the square of `g = clip(rescale_grad * grad + wd * weight)`.
    The result is `weight - lr * g / sqrt(n + epsilon)`, clipped by `clip_weights`.

    >>> n = nd.zeros(1)
    >>> weight = nd.rmsprop_update(nd.ones(1), nd.array([4]), n, lr=1, gamma1=0.75)
    >>> weight.asnumpy().tolist(), n.asnumpy().tolist()
    ([-1.0], [4.0])
    """

    lr: LearningRate
    gamma1: Annotated[float, Param("The share of `n` that each step keeps.", runtime=True)] = 0.95
    epsilon: Epsilon = 1e-8
    wd: Decay = 0.0
    rescale_grad: Rescale = 1.0
    clip_gradient: Clip = -1.0
    clip_weights: Annotated[
        float, Param("The largest magnitude of the result. Negative for no limit.", runtime=True)
    ] = -1.0
    auxiliary_states = ("n",)
    _own_fields = ("gamma1", "epsilon", "clip_weights")
    _step = _in_blocks(_rmsprop)


@register("_sparse_adagrad_update", aliases=["adagrad_update"])
class AdagradUpdate(_Update):
    """The weight after a step of AdaGrad. Updates `history` in place.

    `history` is the sum of the squares of `g = clip(rescale_grad * grad)`. The result is
    `weight - lr * (g / sqrt(history + epsilon) + wd * weight)`.

    >>> history = nd.array([9])
    >>> weight = nd.adagrad_update(nd.ones(1), nd.array([4]), history, lr=2.5, epsilon=0)
    >>> weight.asnumpy().tolist(), history.asnumpy().tolist()
    ([-1.0], [25.0])
    """

    lr: LearningRate
    epsilon: Epsilon = 1e-7
    wd: Annotated[float, Param("Weight decay, which `history` does not see.", runtime=True)] = 0.0
    rescale_grad: Rescale = 1.0
    clip_gradient: Clip = -1.0
    lazy_update: Lazy = True
    auxiliary_states = ("history",)
    _own_fields = ("epsilon",)
    _step = _in_blocks(_adagrad)
