"""softmax and log_softmax on whole arrays, for any device. The CPU has them as single loops."""

from typing import Any

import numpy as np

from ophost import Array, Call, Kernel, Shape


def _shifted(op: Any, data: Array) -> Any:
    """The logits less the largest. The temperature comes second, as it could overflow them."""
    if not op.temperature:
        return data - data.max(op.axis, keepdims=True)
    extreme = data.max if op.temperature > 0 else data.min
    return (data - extreme(op.axis, keepdims=True)) / op.temperature


class Softmax:
    def forward(self: Any, data: Array, length: None = None, *, call: Call) -> Any:
        powers = np.exp(_shifted(self, data))
        return np.divide(powers, powers.sum(self.axis, keepdims=True), out=call.output())

    def backward(self: Any, grad: Array, output: Array, length: None = None) -> Any:
        centred = grad - (grad * output).sum(self.axis, keepdims=True)
        return output * centred / (self.temperature or 1), None


class LogSoftmax:
    def forward(self: Any, data: Array) -> Any:
        shifted = _shifted(self, data)
        return shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True))

    def backward(self: Any, grad: Array, output: Array) -> Any:
        slope = grad - np.exp(output) * grad.sum(self.axis, keepdims=True)
        return slope / (self.temperature or 1)


def _is_plain(op: Any, in_shapes: list[Shape]) -> bool:
    return not op.use_length and op.dtype is None and 0 not in in_shapes[0]


KERNELS = [
    Kernel("softmax", Softmax, device="*", when=_is_plain),
    Kernel("log_softmax", LogSoftmax, device="*", when=_is_plain),
]
