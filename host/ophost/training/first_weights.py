"""The values with which a module's weights and auxiliary states start."""

from collections.abc import Mapping
from typing import Any

from ophost import nd
from ophost.array.ndarray import NDArray
from ophost.graph import binding
from ophost.graph.node import Variable
from ophost.graph.symbol import Symbol
from ophost.runtime.context import CPU
from ophost.training import initializer as init
from ophost.training.base_module import NotReadyError

# Inputs that start in one way whatever their variable is called. None stands for any operator.
_BY_ROLE = {
    ("LeakyReLU", "gamma"): init.Constant(0.25),
    ("UpSampling", "weight"): init.Bilinear(),
    (None, "moving_mean"): init.Zero(),
    (None, "moving_var"): init.One(),
}


def _attributes(symbol: Symbol) -> dict[str, dict[str, str]]:
    attributes = symbol.attr_dict()
    for node in symbol._graph.operations:
        for role, (source, _) in zip(node.names.inputs, node.inputs, strict=False):
            usual = _BY_ROLE.get((node.operator.name, role)) or _BY_ROLE.get((None, role))
            if usual and isinstance(source, Variable):
                attributes.setdefault(source.name, {}).setdefault("__init__", usual.dumps())
    return attributes


def first_weights(
    symbol: Symbol,
    bound: Mapping[str, NDArray],
    given: Mapping[str, Any] | None,
    initializer: Any,
    allow_missing: bool,
) -> dict[str, NDArray]:
    """New values for the `bound` arrays, from `given` or else the initializer, if there is one."""
    values = {n: binding.as_array(x, n) for n, x in (given or {}).items() if n in bound}
    for name, value in values.items():
        binding.check_shape(name, value, bound[name])
    missing = sorted(bound.keys() - values.keys())
    if missing and not allow_missing and (given is not None or initializer is None):
        raise NotReadyError(f"no value is given for {', '.join(missing)}. Is allow_missing meant?")
    if missing and initializer is not None:
        attributes = _attributes(symbol)
        fill = initializer if callable(initializer) else init.create(initializer)
        for name in missing:
            values[name] = nd.zeros(bound[name].shape, CPU, bound[name].dtype)
            fill(init.InitDesc(name, attributes.get(name)), values[name])
    return values
