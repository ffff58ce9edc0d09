"""The computing half of MXNet's contract."""

from typing import Any

from ophost.array.ndarray import NDArray
from ophost.errors import ContractError, GradientError


class CustomOp:
    """Computes one call of an operator, so `forward` may keep state on `self` for `backward`.

    Every list holds NDArrays, but for `req`, which holds a request for each array to be written.
    Inputs are read-only. Outputs and input gradients start as zeros.
    """

    def forward(
        self,
        is_train: bool,
        req: list[str],
        in_data: list[NDArray],
        out_data: list[NDArray],
        aux: list[NDArray],
    ) -> None:
        """Write the outputs into `out_data`."""
        raise ContractError(f"{type(self).__name__} defines no forward")

    def backward(
        self,
        req: list[str],
        out_grad: list[NDArray],
        in_data: list[NDArray],
        out_data: list[NDArray],
        in_grad: list[NDArray],
        aux: list[NDArray],
    ) -> None:
        """Write the gradients of the inputs into `in_grad`."""
        raise missing_backward(type(self))

    def assign(self, dst: Any, req: str, src: Any) -> None:
        """Put `src` (a number or an array, broadcast and cast) in `dst` as the request says.

        "write" and "inplace" overwrite, "add" adds, and "null" does nothing.
        """
        if req == "write" or req == "inplace":
            if isinstance(dst, NDArray):
                dst._assign(src)
            else:
                dst[...] = src
        elif req == "add":
            old, new = (x._data if isinstance(x, NDArray) else x for x in (dst, src))
            self.assign(dst, "write", old + new)
        elif req != "null":
            raise ContractError(f"req should be null, write, inplace or add, but is {req!r}")


def missing_backward(cls: type) -> GradientError:
    return GradientError(
        f"a gradient is needed, but {cls.__name__} defines no backward. Write one, or name the "
        "inputs in the operator's `non_differentiable`."
    )
