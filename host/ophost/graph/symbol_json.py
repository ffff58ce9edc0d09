"""MXNet's symbol JSON. All three of its dialects are read, and the last is written."""

import graphlib
import json
from collections.abc import Iterable
from json.encoder import encode_basestring
from typing import Any, NamedTuple

import numpy as np

from ophost.contract.array_op import ArrayOp
from ophost.contract.inference import check_input_count
from ophost.contract.params import as_text
from ophost.dispatch.arguments import prop_for
from ophost.errors import FileFormatError, UnknownOperatorError
from ophost.graph.indexed import IndexedGraph
from ophost.graph.node import HIDDEN_KEYS, Edge, Operation, Variable, explain, stored_key
from ophost.registry.declarations import SCRIPT
from ophost.registry.host import current_host
from ophost.registry.resolved import ResolvedOperator

_VERSION = 10901
_ABSENT = "__absent__"  # the optional inputs that a node goes without
# MXNet hands an operator each of its node's keys that has no double underscores, and a Custom one
# all of them. So such attributes are written in this attribute of the graph, by node number.
_NOTES = "ophost_node_attributes"
# Inference keeps a record for each output, and one short node can claim a million of them.
_SPARE_OUTPUTS = 2**20
# Hints for MXNet's GPU libraries, which some versions wrote on operators that lack them now.
HINTS = ("workspace", "cudnn_off", "cudnn_tune")


def _is_hidden(key: str) -> bool:
    return key.startswith("__") and key.endswith("__")


def is_attribute(key: str) -> bool:
    """Whether a key is a note on a node, and not a parameter of its operator."""
    return _is_hidden(key) or key.endswith(HIDDEN_KEYS)


def _is_custom(operator: ResolvedOperator) -> bool:
    return operator.provider is SCRIPT or not issubclass(operator.cls, ArrayOp)


def parameters_of(node: Operation) -> dict[str, str]:
    """A node's parameters, as the text that MXNet would hold."""
    if isinstance(node.prop, ArrayOp):
        # Parsed values, as MXNet can read `float16` but not `<class 'numpy.float16'>`.
        given = [name for name in node.params if name in node.prop.fields()]
        values = {
            n: getattr(node.prop, n)
            for n in given
            if node.params[n] is not None or getattr(node.prop, n) is None
        }
        params = {n: v.name if isinstance(v, np.dtype) else as_text(v) for n, v in values.items()}
    else:
        params = {name: as_text(value) for name, value in node.params.items()}
    if _is_custom(node.operator):
        params["op_type"] = node.operator.name
    if node.absent:
        params[_ABSENT] = ",".join(node.absent)
    return params


def attributes_of(node: Variable | Operation) -> dict[str, str]:
    """A node's parameters and attributes together."""
    params = parameters_of(node) if isinstance(node, Operation) else {}
    return dict(sorted((node.attributes | params).items()))


def _notes(node: Variable | Operation) -> dict[str, str]:
    """The attributes that MXNet would take for parameters."""
    if isinstance(node, Variable):
        return {}
    is_custom = _is_custom(node.operator)
    return {k: v for k, v in sorted(node.attributes.items()) if is_custom or not _is_hidden(k)}


def _written(node: Variable | Operation) -> tuple[str, str, dict[str, str]]:
    """A node's `op` and its `attrs` field as JSON, and its notes."""
    op, notes, params = "null", _notes(node), {}
    if isinstance(node, Operation):
        op = "Custom" if _is_custom(node.operator) else node.operator.name
        params = parameters_of(node)
    pairs = [
        f"{encode_basestring(key)}: {encode_basestring(value)}"
        for key, value in sorted((node.attributes | params).items())
        if key in params or key not in notes
    ]
    return encode_basestring(op), f'"attrs": {{{", ".join(pairs)}}}, ' if pairs else "", notes


def dumps(graph: IndexedGraph) -> str:
    numbers: dict[Variable | Operation, int] = {}
    entries, variables, row_starts, notes = [], [], [0], {}
    alike: dict[object, tuple[str, str, dict[str, str]]] = {}  # equal parameters share a prop
    for number, node in enumerate(graph.nodes):
        numbers[node], kind = number, None
        edges: list[str] = []
        if isinstance(node, Variable):
            variables.append(number)
        else:
            kind, arguments = id(node.prop), len(node.names.arguments)
            for source, index in node.inputs:
                # The third number counts the changes made to an auxiliary state.
                edges.append(f"[{numbers[source]}, {index}, {0 if len(edges) < arguments else 1}]")
        key = (kind, *node.attributes.items()) if node.attributes else kind
        op, attributes, own_notes = alike.get(key) or alike.setdefault(key, _written(node))
        name, inputs = encode_basestring(node.name), ", ".join(edges)
        entries.append(f'{{"op": {op}, "name": {name}, {attributes}"inputs": [{inputs}]}}')
        row_starts.append(row_starts[-1] + node.visible)
        if own_notes:
            notes[number] = own_notes
    about: dict[str, list[Any]] = {"mxnet_version": ["int", _VERSION]}
    if notes:
        about[_NOTES] = ["str", json.dumps(notes)]
    heads = [[numbers[node], index, 0] for node, index in graph.heads]
    # MXNet reads UTF-8, but no escape by number. Only a lone surrogate, which has no UTF-8, and a
    # rare control character get one.
    listed = ",\n    ".join(entries).encode(errors="backslashreplace").decode()
    return (
        f'{{\n  "nodes": [\n    {listed}\n  ],\n  "arg_nodes": {variables},\n'
        f'  "node_row_ptr": {row_starts},\n  "heads": {heads},\n'
        f'  "attrs": {json.dumps(about)}\n}}\n'
    )


class RawNode(NamedTuple):
    """A node as the file has it, whether or not its operator exists."""

    op: str
    name: str
    values: dict[str, str]  # parameters and attributes, mixed
    notes: dict[str, str]  # attributes, where the file keeps them apart
    inputs: list[tuple[int, int]]

    @property
    def op_name(self) -> str:
        return self.values.get("op_type", "Custom") if self.op == "Custom" else self.op


class RawGraph(NamedTuple):
    nodes: list[RawNode]
    heads: list[tuple[int, int]]
    version: int


def parse(text: str | bytes, source: str) -> RawGraph:
    """Check the file's structure, without looking up any operator."""
    try:
        text = text.removeprefix("\ufeff") if isinstance(text, str) else text
        document = json.loads(text, strict=False)  # MXNet leaves most control characters bare
        entries = _field(document, "nodes", list)
        notes = json.loads(_graph_attribute(document, _NOTES, "{}"))
        nodes = [_raw_node(entry, n, len(entries), notes) for n, entry in enumerate(entries)]
        heads = _edges(_field(document, "heads", list), len(nodes))
        if not heads:
            raise ValueError("it has no heads")
        return RawGraph(nodes, heads, _graph_attribute(document, "mxnet_version", 0))
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{source} is not a symbol's JSON: {error}") from None


def _field(entry: Any, key: str, kind: type, default: Any = None) -> Any:
    value = entry.get(key, default) if isinstance(entry, dict) else None
    if not isinstance(value, kind):
        raise ValueError(f"{key!r} is missing, or is not a {kind.__name__}")
    return value


def _graph_attribute(document: Any, key: str, default: int | str) -> Any:
    pair = _field(_field(document, "attrs", dict, {}), key, list, ["", default])
    if len(pair) != 2 or type(pair[1]) is not type(default):
        raise ValueError(f"{key!r} should be a type's name and a value of that type")
    return pair[1]


def _raw_node(entry: Any, number: int, count: int, notes_by_node: Any) -> RawNode:
    try:
        op, name = _field(entry, "op", str), _field(entry, "name", str)
        values = _field(entry, "attrs", dict) if "attrs" in entry else {}
        notes: dict[str, str] = {}
        if "param" in entry:
            values, notes = _field(entry, "param", dict) | values, _field(entry, "attr", dict, {})
        elif "attr" in entry:
            values = _field(entry, "attr", dict) | values
        if notes_by_node != {}:
            notes |= _field(notes_by_node, str(number), dict, {})
        for key, value in (*values.items(), *notes.items()) if notes else values.items():
            if not isinstance(value, str):
                raise ValueError(f"the value of {key!r:.60} should be in quotes")
        inputs = _edges(_field(entry, "inputs", list), count)
        if op == "null" and inputs:
            raise ValueError("a variable has inputs")
        return RawNode(op, name, values, notes, inputs)
    except ValueError as error:
        raise ValueError(f"in node {number}, {error}") from None


def _edges(edges: list[Any], count: int) -> list[tuple[int, int]]:
    pairs = []
    for edge in edges:
        is_edge = type(edge) is list and 2 <= len(edge) <= 3
        is_edge = is_edge and type(edge[0]) is type(edge[1]) is type(edge[-1]) is int
        if not is_edge or not 0 <= edge[0] < count or edge[1] < 0:
            raise ValueError(f"{edge!r:.60} is no output of any of the {count} nodes")
        pairs.append((edge[0], edge[1]))
    return pairs


def find_operators(
    nodes: Iterable[RawNode],
) -> tuple[dict[tuple[str, str], ResolvedOperator], list[str]]:
    """The current host's operator for each `(op, op_name)`, and the names of those it lacks."""
    host, found, missing = current_host(), {}, []
    for op, name in dict.fromkeys((node.op, node.op_name) for node in nodes if node.op != "null"):
        resolve = host._resolve_op_type if op == "Custom" else host._resolve_name
        try:
            found[op, name] = resolve(name)
        except UnknownOperatorError:
            missing.append(name)
    return found, missing


def _order(nodes: list[RawNode], source: str) -> Iterable[int]:
    """The nodes' numbers, each after those of its inputs, as most files have them already."""
    if not any(edge[0] >= number for number, node in enumerate(nodes) for edge in node.inputs):
        return range(len(nodes))
    sources = {number: [edge[0] for edge in node.inputs] for number, node in enumerate(nodes)}
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        name = nodes[error.args[1][0]].name
        raise FileFormatError(f"{source} has a cycle, through the node {name!r}") from None


def loads(text: str | bytes, source: str) -> list[Edge]:
    raw = parse(text, source)
    operators, missing = find_operators(raw.nodes)
    if missing:
        names = ", ".join(repr(name)[1:-1] for name in missing)  # with control characters escaped
        failures = "".join(f" {failure}" for failure in current_host().failures)
        raise UnknownOperatorError(
            f"{source} needs operators that are not registered: {names}. "
            f"Install their plugins, or import the code that registers them.{failures}"
        )
    built: dict[int, Variable | Operation] = {}

    def edges(pairs: list[tuple[int, int]]) -> list[Edge]:
        found: list[Edge] = []
        for number, index in pairs:
            if index >= built[number].visible:
                raise FileFormatError(
                    f"{source} uses output {index} of {built[number].name!r}, which has none such"
                )
            found.append((built[number], index))
        return found

    outputs_left = _SPARE_OUTPUTS + len(text)
    for number in _order(raw.nodes, source):
        node, origin = raw.nodes[number], f"{source}, node {number}"
        inputs = edges(node.inputs)
        try:
            if node.op == "null":
                built[number] = variable = Variable(node.name, node.values | node.notes, origin)
                if variable.attributes:
                    variable.stored_shape(), variable.stored_dtype()  # raise if malformed
            else:
                operator = operators[node.op, node.op_name]
                built[number] = _operation(operator, node, inputs, origin, raw.version)
        except Exception as error:
            kind = "variable" if node.op == "null" else node.op_name
            explain(error, kind, node.name, origin, "the constructor")
            raise
        outputs_left -= built[number].visible
        if outputs_left < 0:
            raise FileFormatError(f"{source} claims over a million outputs that nothing can use")
    return edges(raw.heads)


def _operation(
    operator: ResolvedOperator, raw: RawNode, inputs: list[Edge], origin: str, version: int
) -> Operation:
    params, attributes = {}, dict(raw.notes)
    is_typed = issubclass(operator.cls, ArrayOp)
    for key, value in raw.values.items():
        is_hint = is_typed and key in HINTS
        if key not in operator.parameters and (is_attribute(key) or is_hint):
            attributes[key] = value
        elif (raw.op, key) != ("Custom", "op_type"):
            params[key] = value
    absent = tuple(filter(None, attributes.pop(_ABSENT, "").split(","))) if attributes else ()
    if version < 905 and raw.op in ("argmax", "argmin") and params.get("axis") == "-1":
        del params["axis"]  # which then meant the whole array

    names = prop_for(operator, params, len(inputs), absent)[1]
    if len(inputs) == len(names.arguments):  # up to 0.8, auxiliary states were not listed
        inputs = inputs + [(Variable(f"{raw.name}_{n}", {}, origin), 0) for n in names.states]
    check_input_count(names, len(inputs))
    if version < _VERSION and attributes:
        _hand_to_variables(attributes, zip(names.inputs, inputs, strict=True))
    return Operation(operator, raw.name, inputs, params, attributes, origin, absent)


def _hand_to_variables(attributes: dict[str, str], inputs: Iterable[tuple[str, Edge]]) -> None:
    """Old files say `weight_lr_mult` on a node, for the `lr_mult` of its weight."""
    for name, (source, _) in inputs:
        for key in HIDDEN_KEYS:
            if isinstance(source, Variable) and f"{name}_{key}" in attributes:
                source.attributes[stored_key(key)] = attributes.pop(f"{name}_{key}")
