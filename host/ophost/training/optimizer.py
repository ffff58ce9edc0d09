"""Optimizers, with MXNet's formulas and defaults."""

import math
from typing import Any

from ophost import nd
from ophost.array.ndarray import NDArray
from ophost.training.base_optimizer import Index, Optimizer
from ophost.training.updater import Updater, get_updater

__all__ = [
    "NAG",
    "SGD",
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "Optimizer",
    "RMSProp",
    "Updater",
    "create",
    "get_updater",
    "register",
]

register, create = Optimizer.register, Optimizer.create_optimizer


def _zeros(weight: NDArray) -> NDArray:
    return nd.zeros(weight.shape, weight.context, weight.dtype)


def _count_step(optimizer: Optimizer, index: Index) -> dict[str, Any]:
    """Count an update, and give the parameters that every update operator takes."""
    optimizer._update_count(index)
    return {
        "lr": float(optimizer._get_lr(index)),
        "wd": optimizer._get_wd(index),
        "rescale_grad": optimizer.rescale_grad,
        "clip_gradient": optimizer.clip_gradient or -1.0,
    }


def _slope(grad: NDArray, step: dict[str, Any], decay: Any = 0) -> Any:
    """The rescaled and clipped gradient, for the rules that have no operator of their own."""
    slope, limit = grad * step["rescale_grad"] + decay, step["clip_gradient"]
    return slope if limit < 0 else slope.clip(-limit, limit)


@register
class SGD(Optimizer):
    """Gradient descent with momentum, by `nd.sgd_update` and `nd.sgd_mom_update`."""

    def __init__(self, momentum: float = 0.0, lazy_update: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.momentum, self.lazy_update = momentum, lazy_update

    def create_state(self, index: Index, weight: NDArray) -> Any:
        return _zeros(weight) if self.momentum else None

    def update(self, index: Index, weight: NDArray, grad: NDArray, state: Any) -> None:
        step = _count_step(self, index)
        step["lazy_update"] = self.lazy_update
        if state is None:
            nd.sgd_update(weight, grad, out=weight, **step)
        else:
            nd.sgd_mom_update(weight, grad, state, out=weight, momentum=self.momentum, **step)


@register
class NAG(Optimizer):
    """Gradient descent with Nesterov's momentum, by `nd.nag_mom_update`."""

    def __init__(self, momentum: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.momentum = momentum

    def create_state(self, index: Index, weight: NDArray) -> Any:
        return _zeros(weight)

    def update(self, index: Index, weight: NDArray, grad: NDArray, state: Any) -> None:
        step = _count_step(self, index)
        nd.nag_mom_update(weight, grad, state, out=weight, momentum=self.momentum, **step)


@register
class Adam(Optimizer):
    """Adam with bias correction, by `nd.adam_update`."""

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        lazy_update: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.beta1, self.beta2, self.epsilon, self.lazy_update = beta1, beta2, epsilon, lazy_update

    def create_state(self, index: Index, weight: NDArray) -> Any:
        return _zeros(weight), _zeros(weight)

    def update(self, index: Index, weight: NDArray, grad: NDArray, state: Any) -> None:
        step, count = _count_step(self, index), self._index_update_count[index]
        step["lr"] *= math.sqrt(1 - self.beta2**count) / (1 - self.beta1**count)
        step.update(beta1=self.beta1, beta2=self.beta2, epsilon=self.epsilon)
        mean, var = state
        nd.adam_update(weight, grad, mean, var, out=weight, lazy_update=self.lazy_update, **step)


@register
class RMSProp(Optimizer):
    """RMSProp by `nd.rmsprop_update`, or if `centered` Graves's form, with momentum `gamma2`."""

    def __init__(
        self,
        learning_rate: float = 0.001,
        gamma1: float = 0.9,
        gamma2: float = 0.9,
        epsilon: float = 1e-8,
        centered: bool = False,
        clip_weights: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.gamma1, self.gamma2, self.epsilon = gamma1, gamma2, epsilon
        self.centered, self.clip_weights = centered, clip_weights

    def create_state(self, index: Index, weight: NDArray) -> Any:
        return tuple(_zeros(weight) for _ in range(3 if self.centered else 1))

    def update(self, index: Index, weight: NDArray, grad: NDArray, state: Any) -> None:
        step, kept, limit = _count_step(self, index), self.gamma1, self.clip_weights
        if not self.centered:
            step.update(gamma1=kept, epsilon=self.epsilon, clip_weights=limit or -1.0)
            nd.rmsprop_update(weight, grad, *state, out=weight, **step)
            return
        square, mean, move = state
        slope = _slope(grad, step, step["wd"] * weight)
        square[:] = kept * square + (1 - kept) * slope * slope
        mean[:] = kept * mean + (1 - kept) * slope
        spread = nd.sqrt(square - mean * mean + self.epsilon)
        move[:] = self.gamma2 * move - step["lr"] * slope / spread
        weight[:] = (weight + move).clip(-limit, limit) if limit else weight + move


@register
class AdaGrad(Optimizer):
    """Divides each step by the root of the sum of all squared gradients so far."""

    def __init__(self, eps: float = 1e-7, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.float_stable_eps = eps

    def create_state(self, index: Index, weight: NDArray) -> Any:
        return _zeros(weight)

    def update(self, index: Index, weight: NDArray, grad: NDArray, state: Any) -> None:
        step = _count_step(self, index)
        # Without decay, a row that has no gradient would not change.
        step.update(epsilon=self.float_stable_eps, lazy_update=not step["wd"])
        nd.adagrad_update(weight, grad, state, out=weight, **step)


@register
class AdaDelta(Optimizer):
    """Scales each step by the ratio of recent steps to recent gradients. It uses no rate."""

    def __init__(self, rho: float = 0.9, epsilon: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rho, self.epsilon = rho, epsilon

    def create_state(self, index: Index, weight: NDArray) -> Any:
        return _zeros(weight), _zeros(weight)

    def update(self, index: Index, weight: NDArray, grad: NDArray, state: Any) -> None:
        step, (slopes, moves) = _count_step(self, index), state
        slope = _slope(grad, step)
        slopes[:] = self.rho * slopes + (1 - self.rho) * slope * slope
        move = nd.sqrt(moves + self.epsilon) / nd.sqrt(slopes + self.epsilon) * slope
        moves[:] = self.rho * moves + (1 - self.rho) * move * move
        weight -= move + step["wd"] * weight
