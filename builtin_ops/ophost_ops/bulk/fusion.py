"""The pass that fuses chains and trees of elementwise operators."""

import json
from typing import Any, NamedTuple

from ophost import Elementwise, OphostError, Symbol, current_context, current_host, sym
from ophost_ops.bulk import REALS
from ophost_ops.bulk.formula import Tree
from ophost_ops.bulk.fused import (
    MOST_INPUTS,
    MOST_OPERATORS,
    can_run,
    has_gradient,
    is_elementwise,
)


class _Group(NamedTuple):
    """A node, and the groups behind those of its inputs that nothing else reads."""

    members: tuple["_Group | None", ...]  # for each input
    operators: int
    inputs: frozenset[Any]


def _key(value: Symbol) -> Any:
    """The same for all symbols of one value."""
    return value.node, value.list_outputs()[0]


def _values(prop: Any) -> dict[str, Any]:
    return {name: getattr(prop, name) for name in prop.fields()}


class _Grouping:
    """Visits each node in turn, and changes nothing."""

    def __init__(self, is_train: bool, needs_same_shape: bool) -> None:
        self._is_train, self._needs_same_shape = is_train, needs_same_shape
        self._verdicts: dict[Any, bool] = {}
        self._offered: dict[Any, _Group] = {}  # the groups that their one reader may take in
        #: For each node in turn, its group, unless another has taken that in.
        self.groups: dict[Any, _Group | None] = {}

    def visit(self, node: Any) -> None:
        self.groups[node] = None
        if not self._is_fusable(node):
            return
        sources, keys = [each.node for each in node.inputs], list(map(_key, node.inputs))
        members: list[_Group | None] = [None] * len(keys)
        for index, source in enumerate(sources):
            members[index] = self._offered.get(source)
            joined = _group_of(members, keys)
            if joined.operators > MOST_OPERATORS or len(joined.inputs) > MOST_INPUTS:
                members[index] = None
            elif members[index]:
                self.groups[source] = None
        self.groups[node] = group = _group_of(members, keys)
        if node.uses == [1]:
            self._offered[node] = group

    def _is_fusable(self, node: Any) -> bool:
        prop = node.prop
        if not is_elementwise(prop) or len(node.inputs) > MOST_INPUTS:
            return False
        dtypes = set(node.dtypes)
        if len(dtypes) > 1 or (dtype := dtypes.pop()) is None or dtype not in REALS:
            return False
        if (node.is_constant and not self._is_train) or not node.runs(type(prop)):
            return False
        key = type(prop), dtype, len(node.inputs), *_values(prop).values()
        if key not in self._verdicts:
            self._verdicts[key] = (
                _is_found_by_name(node)
                and (has_gradient(prop) or not self._is_train)
                and (prop.same_shape or not self._needs_same_shape)
                and can_run(Tree(prop, tuple(range(len(node.inputs)))), dtype)
            )
        return self._verdicts[key]


def _is_found_by_name(node: Any) -> bool:
    """A formula names its operators, so the name must still mean the same code."""
    try:
        found = current_host().describe(node.op)
    except OphostError:
        return False
    has_own_kernel = isinstance(node.prop, Elementwise) and bool(found.kernels)
    return found.cls is type(node.prop) and not has_own_kernel


def _group_of(members: list[_Group | None], keys: list[Any]) -> _Group:
    inputs = (each.inputs if each else {key} for each, key in zip(members, keys, strict=True))
    operators = 1 + sum(each.operators for each in members if each)
    return _Group(tuple(members), operators, frozenset().union(*inputs))


def _term(node: Any, group: _Group, inputs: dict[Any, Symbol]) -> list[Any]:
    """The group's formula. `inputs` gets the values that it reads."""
    term = [node.op, _values(node.prop)]
    for value, member in zip(node.inputs, group.members, strict=True):
        if member:
            term.append(_term(value.node, member, inputs))
        else:
            inputs.setdefault(_key(value), value)
            term.append(list(inputs).index(_key(value)))
    return term


def _has_chain(symbol: Symbol) -> bool:
    """Whether one elementwise node reads another."""
    nodes = set()

    def note(node: Any) -> None:
        if is_elementwise(node.prop):
            nodes.add(node)

    symbol.rewrite(note)
    return any(each.node in nodes for node in nodes for each in node.inputs)


def _has_open_extents(symbol: Symbol) -> bool:
    """Whether a node such as `zeros((0, 200))` takes its shape from where it is used."""
    shapes = []

    def note(node: Any) -> None:
        if name := getattr(node.prop, "shape_parameter", None):
            shapes.append(getattr(node.prop, name))

    symbol.rewrite(note)
    return any(not shape or 0 in shape for shape in shapes)


def fuse_elementwise(symbol: Symbol, is_train: bool) -> Symbol:
    """Nothing is compiled but authors' own functions, which they would need unfused too."""
    if not current_context().is_cpu or not _has_chain(symbol):
        return symbol
    # Shapes are inferred backwards through a fused node only if all its arrays have one shape.
    grouping = _Grouping(is_train, _has_open_extents(symbol))
    symbol.rewrite(grouping.visit)
    groups = iter(grouping.groups.values())

    def replace(node: Any) -> Any:
        group, inputs = next(groups), dict[Any, Symbol]()
        if group is None or group.operators < 2:
            return None
        formula = json.dumps(_term(node, group, inputs))
        return sym.Custom(
            *inputs.values(), op_type="_fused_elementwise", formula=formula, name=node.name
        )

    return symbol.rewrite(replace)
