"""MXNet's `mx.operator`: the classes against which an operator is written."""

from ophost.contract.array_op import ArrayOp
from ophost.contract.custom_op import CustomOp
from ophost.contract.prop import CustomOpProp
from ophost.registry.host import current_host, register

__all__ = ["ArrayOp", "CustomOp", "CustomOpProp", "get_all_registered_operators", "register"]


def get_all_registered_operators() -> list[str]:
    """The names of the current host's operators."""
    return current_host().operators()
