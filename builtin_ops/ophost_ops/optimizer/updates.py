"""One step of an optimizer, as a single pass over the weight, its gradient and its states."""

from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from ophost import FLOATS, Array, ArrayOp, Call, CLibrary, Param, Sample, ShapeError, register

_LIBRARIES = {
    size: CLibrary(Path(__file__).with_name(f"steps_float{8 * size}.c")) for size in (4, 8)
}

LearningRate = Annotated[float, Param("The learning rate.", runtime=True)]
Momentum = Annotated[float, Param("The share of `mom` that each step keeps.", runtime=True)]
Decay = Annotated[float, Param("Weight decay: `wd * weight` joins the gradient.", runtime=True)]
Rescale = Annotated[float, Param("The gradient is multiplied by this first.", runtime=True)]
Clip = Annotated[
    float, Param("The largest magnitude of the gradient. Negative for no limit.", runtime=True)
]
Epsilon = Annotated[float, Param("Keeps the divisor away from zero.", runtime=True)]
Lazy = Annotated[bool, Param("Change only the rows that a row-sparse gradient stores.")]


class Rule(IntEnum):
    """The formulas of steps.h."""

    SGD, SGD_MOM, NAG_MOM, ADAM, RMSPROP, ADAGRAD = range(6)


class _Update(ArrayOp):
    """A subclass names its rule, and gives the numbers that this takes after the common four."""

    _rule: Rule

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

    def _own_numbers(self) -> tuple[float, float, float, float]:
        """Epsilon, the share of each state that a step keeps, and the limit of the weight."""
        return 0.0, 0.0, 0.0, -1.0

    def forward(self, weight: Array, grad: Array, *states: Array, call: Call) -> Array:
        return self.apply(weight, grad, call.output(), *states)

    def apply(
        self: Any, weight: Array, grad: Array, out: Array, *states: Array, rows: Array | None = None
    ) -> Array:
        """Fill `out`, which may be `weight`, and update the states. All are float32 or float64.

        With `rows`, distinct int64 positions on the first axis, `grad` has only those rows of the
        gradient, and no others are written.
        """
        first, second = (*states, None, None)[:2]
        size = grad.size
        width = size if rows is None else size // (len(rows) or 1)
        _LIBRARIES[out.itemsize].step(
            self._rule, weight, grad, out, first, second, rows, size, width,
            self.lr, self.wd, self.rescale_grad, self.clip_gradient, *self._own_numbers(),
        )  # fmt: skip
        return out

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        weight, grad = rng.normal(size=(2, 3, 5))
        states = list(rng.uniform(size=(len(cls.auxiliary_states), 3, 5)))
        numbers = {"lr": 0.1, "wd": 0.2, "rescale_grad": 1.5, "clip_gradient": 0.7}
        floats = [name for name, field in cls.fields().items() if field.kind is float]
        numbers = dict.fromkeys(floats, 0.6) | numbers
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
    _rule = Rule.SGD


class _MomentumUpdate(_Update):
    lr: LearningRate
    momentum: Momentum = 0.0
    wd: Decay = 0.0
    rescale_grad: Rescale = 1.0
    clip_gradient: Clip = -1.0
    auxiliary_states = ("mom",)

    def _own_numbers(self) -> tuple[float, float, float, float]:
        return 0.0, self.momentum, 0.0, -1.0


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
    _rule = Rule.SGD_MOM


@register("nag_mom_update")
class NagMomUpdate(_MomentumUpdate):
    """The weight after a step with Nesterov's momentum. Updates `mom` in place.

    `g` and `mom` are those of `sgd_mom_update`. The result is `weight + momentum * mom - lr * g`.

    >>> mom = nd.array([2])
    >>> weight = nd.nag_mom_update(nd.array([10]), nd.array([4]), mom, lr=1, momentum=0.5)
    >>> weight.asnumpy().tolist(), mom.asnumpy().tolist()
    ([4.5], [-3.0])
    """

    _rule = Rule.NAG_MOM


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
    _rule = Rule.ADAM

    def _own_numbers(self) -> tuple[float, float, float, float]:
        return self.epsilon, self.beta1, self.beta2, -1.0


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
    _rule = Rule.RMSPROP

    def _own_numbers(self) -> tuple[float, float, float, float]:
        return self.epsilon, self.gamma1, 0.0, self.clip_weights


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
    _rule = Rule.ADAGRAD

    def _own_numbers(self) -> tuple[float, float, float, float]:
        return self.epsilon, 0.0, 0.0, -1.0
