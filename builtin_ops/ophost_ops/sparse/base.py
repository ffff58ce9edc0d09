"""How the family gives sparse kernels to operators that other families define."""

from collections.abc import Callable, Sequence
from typing import Any

from ophost import Kernel

SPARSE = ("csr", "row_sparse")
KERNELS: list[Kernel] = []


def dense(group: Sequence[Any]) -> list[str]:
    return ["default"] * len(group)


def sparse_kernel(
    names: str,
    stypes: Sequence[str] = SPARSE,
    when: Callable[..., bool] = lambda op, shapes: True,
) -> Callable[[type], type]:
    """Declare a class as the kernel of these operators, for calls with an input of these types."""

    def is_served(op: Any, shapes: Any) -> bool:
        # Another package may have replaced the operator, and with it the fields that are read here.
        return type(op).__module__.startswith("ophost_ops.") and when(op, shapes)

    def declare(cls: type) -> type:
        KERNELS.extend(Kernel(name, cls, stypes=stypes, when=is_served) for name in names.split())
        return cls

    return declare
