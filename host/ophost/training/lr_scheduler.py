"""Schedules: the learning rate as a function of the number of updates so far.

None keeps a state, so a resumed run gets the rate that an unbroken one would.
"""

import bisect
import itertools
import math
from collections.abc import Sequence

from ophost.errors import ContractError, ParameterError

__all__ = [
    "CosineScheduler",
    "FactorScheduler",
    "LRScheduler",
    "MultiFactorScheduler",
    "PolyScheduler",
]


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise ParameterError(message)


class LRScheduler:
    """A subclass defines `__call__(num_update)`. An optimizer's `learning_rate` sets `base_lr`."""

    def __init__(
        self,
        base_lr: float = 0.01,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        _require(warmup_steps >= 0, f"warmup_steps should be at least 0, but is {warmup_steps}")
        _require(warmup_begin_lr <= base_lr, f"warmup_begin_lr should be at most {base_lr=}")
        modes = ("linear", "constant")
        _require(warmup_mode in modes, f"warmup_mode should be one of {modes}, not {warmup_mode!r}")
        self.base_lr = self.warmup_final_lr = base_lr
        self.warmup_steps, self.warmup_begin_lr = warmup_steps, warmup_begin_lr
        self.warmup_mode = warmup_mode

    def get_warmup_lr(self, num_update: int) -> float:
        share = num_update / self.warmup_steps if self.warmup_mode == "linear" else 0
        return self.warmup_begin_lr + (self.warmup_final_lr - self.warmup_begin_lr) * share

    def __call__(self, num_update: int) -> float:
        if num_update < self.warmup_steps:
            return self.get_warmup_lr(num_update)
        return self._after_warmup(num_update)

    def _after_warmup(self, num_update: int) -> float:
        raise ContractError(f"{type(self).__name__} defines no __call__")


class FactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after every `step` updates, down to `stop_factor_lr`."""

    def __init__(
        self,
        step: int,
        factor: float = 1,
        stop_factor_lr: float = 1e-8,
        base_lr: float = 0.01,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        _require(step >= 1, f"step should be at least 1, but is {step}")
        _require(factor <= 1, f"factor should be at most 1, but is {factor}")
        self.step, self.factor, self.stop_factor_lr = step, factor, stop_factor_lr

    def _after_warmup(self, num_update: int) -> float:
        drops = math.ceil(num_update / self.step) - 1
        if drops <= 0:
            return self.base_lr
        return max(self.base_lr * self.factor**drops, self.stop_factor_lr)


class MultiFactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after each of the update counts in `step`."""

    def __init__(
        self,
        step: Sequence[int],
        factor: float = 1,
        base_lr: float = 0.01,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        is_rising = all(early < late for early, late in itertools.pairwise([0, *step]))
        _require(is_rising, f"step should be positive and increasing, but is {step}")
        _require(factor <= 1, f"factor should be at most 1, but is {factor}")
        self.step, self.factor = list(step), factor

    def _after_warmup(self, num_update: int) -> float:
        return self.base_lr * self.factor ** bisect.bisect_left(self.step, num_update)


class _Descent(LRScheduler):
    """Goes to `final_lr` at `max_update`. As in MXNet, it starts from its own `base_lr`."""

    def __init__(
        self,
        max_update: int,
        base_lr: float = 0.01,
        final_lr: float = 0,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        _require(max_update > warmup_steps, f"{max_update=} should be over {warmup_steps=}")
        self.base_lr_orig, self.max_update, self.final_lr = base_lr, max_update, final_lr

    def _progress(self, num_update: int) -> float:
        return min((num_update - self.warmup_steps) / (self.max_update - self.warmup_steps), 1)

    def _at_height(self, share: float) -> float:
        return self.final_lr + (self.base_lr_orig - self.final_lr) * share


class PolyScheduler(_Descent):
    """Falls from `base_lr` to `final_lr` as `(1 - progress) ** pwr`."""

    def __init__(
        self,
        max_update: int,
        base_lr: float = 0.01,
        pwr: float = 2,
        final_lr: float = 0,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(max_update, base_lr, final_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        self.power = pwr

    def _after_warmup(self, num_update: int) -> float:
        return self._at_height((1 - self._progress(num_update)) ** self.power)


class CosineScheduler(_Descent):
    """Falls from `base_lr` to `final_lr` along half a cosine."""

    def _after_warmup(self, num_update: int) -> float:
        return self._at_height((1 + math.cos(math.pi * self._progress(num_update))) / 2)
