"""Put quantized forms in the place of nodes, with conversions round them. The names are MXNet's."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ophost import nd, sym
from ophost.array.creation import array
from ophost.array.ndarray import NDArray
from ophost.contract.quantized_form import QuantizedForm
from ophost.contrib.quantization.calibration import Ranges
from ophost.contrib.quantization.forms import Chooser
from ophost.contrib.quantization.statistics import Extremes, Histogram
from ophost.errors import ContractError, DataError, DTypeError
from ophost.graph.inference import infer_dtypes
from ophost.graph.node import Edge, Operation, Variable
from ophost.graph.rewriting import outputs_of
from ophost.graph.symbol import Symbol
from ophost.operator_table import DEQUANTIZE, QUANTIZE, REQUANTIZE
from ophost.runtime.dtypes import FLOAT32, Array


class Rewriter:
    """Chooses the nodes to quantize, tells which ranges they need, and builds the new graph.

    A value may exist both as floats and as levels. Each is made when something first reads it.
    """

    def __init__(
        self,
        symbol: Symbol,
        weights: dict[str, NDArray],
        chooser: Chooser,
        dtype: str,
        is_smart: bool,
        is_channelwise: bool,
    ) -> None:
        self._graph, self._weights, self._dtype = symbol._graph, dict(weights), dtype
        known = {n: x._spec.dtype for n, x in weights.items() if n in self._graph.variables}
        self._dtypes = infer_dtypes(self._graph, known)
        self.forms: dict[Operation, QuantizedForm] = {}
        # For each value, the form of each reader that takes it as levels, and None for the others.
        self._readers: dict[Edge, list[QuantizedForm | None]] = defaultdict(list)
        self._is_channelwise = is_channelwise
        self._single_ranged: set[Edge] = set()  # something reads them with only one range
        for node in self._graph.operations:
            form = chooser.form_of(node)
            if isinstance(form, QuantizedForm) and self._suits(node, form, is_smart):
                self.forms[node] = form
            chosen = self.forms.get(node)
            positions = _quantized_positions(node, chosen) if chosen else []
            for position, edge in enumerate(node.inputs):
                self._readers[self._one(edge)].append(chosen if position in positions else None)
            for position in positions:
                if chosen and node.names.arguments[position] not in chosen.channelwise_inputs:
                    self._single_ranged.add(self._one(node.inputs[position]))
        for edge in self._graph.heads:
            self._readers[self._one(edge)].append(None)
        self._ranges: Ranges = {}
        self._floats: dict[Edge, Symbol] = {}
        self._levels: dict[Edge, list[Symbol]] = {}  # with the two ends of their range

    def _one(self, edge: Edge) -> Edge:
        """Variables of one name are one value."""
        source = edge[0]
        return (self._graph.variables[source.name], 0) if isinstance(source, Variable) else edge

    def _is_weight(self, edge: Edge) -> bool:
        return isinstance(edge[0], Variable) and edge[0].name in self._weights

    def _suits(self, node: Operation, form: QuantizedForm, is_smart: bool) -> bool:
        edges = [node.inputs[position] for position in _quantized_positions(node, form)]
        if is_smart and form.only_follows:
            sources = [edge[0] for edge in edges if not self._is_weight(edge)]
            if not sources or not all(source in self.forms for source in sources):
                return False
        for slot in self._graph.slots(edges):
            dtype = self._dtypes[slot]
            if dtype is not None and dtype.kind != "f":
                return False
            if dtype is not None and dtype != FLOAT32:
                raise DTypeError(
                    f"only float32 can be quantized, but {node.name} computes in {dtype}. "
                    "Convert the model, or put the node in excluded_sym_names."
                )
        return True

    def _ignores_negatives(self, edge: Edge) -> bool:
        return all(form and form.ignores_negatives for form in self._readers[edge])

    def activations(self, is_entropy: bool) -> dict[Edge, Extremes]:
        """The values whose range has to be calibrated, each with the statistic that does it."""
        # Clipping suits only what is used in 8 bits. In scores, the outliers are the answer.
        shown = {edge for edge, readers in self._readers.items() if not all(readers)}
        for node, carrier in reversed(self.forms.items()):
            if not carrier.needs_requantize and shown.intersection(outputs_of(node)):
                shown.update(node.inputs)
        wanted: dict[Edge, Extremes] = {}
        for edge, readers in self._readers.items():
            form = self.forms.get(edge[0])  # type: ignore[arg-type]
            if form.needs_requantize if form else any(readers) and not self._is_weight(edge):
                clips = is_entropy and not (form and edge in shown)
                wanted[edge] = (Histogram if clips else Extremes)(self._ignores_negatives(edge))
        return wanted

    def quantized(self, ranges: Ranges) -> tuple[Symbol, dict[str, NDArray]]:
        """The new graph, and the weights with the quantized ones among them."""
        self._ranges = ranges
        for node in self._graph.operations:
            if node in self.forms:
                self._replace(node, self.forms[node])
                continue
            inputs = [self._as_floats(edge)._only_head() for edge in node.inputs]
            copy = Symbol(outputs_of(node.with_inputs(inputs)))
            self._floats.update(zip(outputs_of(node), copy, strict=True))
        return sym.Group(map(self._as_floats, self._graph.heads)), self._weights

    def _replace(self, node: Operation, form: QuantizedForm) -> None:
        positions, count = _quantized_positions(node, form), len(node.names.arguments)
        parts = [
            self._as_levels(edge) if position in positions else [self._as_floats(edge)]
            for position, edge in enumerate(node.inputs)
        ]
        inputs = [part[0] for part in parts]
        inputs[count:count] = [end for part in parts for end in part[1:]]
        params = node.params if form.params is None else form.params
        results = _call(form.operator, inputs, f"quantized_{node.name}", **params)
        if len(results) != 3 * node.visible:
            raise ContractError(
                f"{form.operator}, the quantized form of {node.operator.name}, should give "
                f"{3 * node.visible} outputs, levels and then ranges, but gives {len(results)}"
            )
        for index, edge in enumerate(outputs_of(node)):
            first = node.visible + 2 * index
            levels = [results[index], *results[first : first + 2]]
            if form.needs_requantize:
                name = f"requantize_{_label(edge)}"
                levels = _call(REQUANTIZE, levels, name, **self._narrowing(edge, True))
            self._levels[edge] = levels

    def _narrowing(self, edge: Edge, is_sum: bool) -> dict[str, Any]:
        """The parameters of a conversion to levels. Products need level 0 to stand for 0."""
        if edge not in self._ranges:
            is_unsigned = is_sum and self._dtype != "int8" and self._ignores_negatives(edge)
            return {"out_type": "uint8" if is_unsigned else "int8"}
        low, high = self._ranges[edge]
        return {
            "out_type": "int8" if low < 0 and self._dtype == "uint8" else self._dtype,
            "min_calib_range": min(low, 0.0),
            "max_calib_range": high,
        }

    def _as_floats(self, edge: Edge) -> Symbol:
        edge = self._one(edge)
        if edge not in self._floats and isinstance(source := edge[0], Variable):
            if self._is_weight(edge) and any(self._readers[edge]):
                # The layer that its shape was inferred from now reads its levels.
                shape = {"__shape__": str(self._weights[source.name].shape)}
                source = Variable(source.name, source.attributes | shape, source.origin)
            self._floats[edge] = Symbol([(source, 0)])
        if edge not in self._floats:
            name = f"{_label(edge)}_dequantize"
            (self._floats[edge],) = _call(DEQUANTIZE, self._levels[edge], name)
        return self._floats[edge]

    def _as_levels(self, edge: Edge) -> list[Symbol]:
        edge = self._one(edge)
        if edge not in self._levels:
            name = f"{edge[0].output_name(edge[1])}_quantize"
            if self._is_weight(edge):
                self._levels[edge] = self._quantized_weight(edge, name)
            else:
                params = self._narrowing(edge, False)
                self._levels[edge] = _call(QUANTIZE, [self._as_floats(edge)], name, **params)
        return self._levels[edge]

    def _quantized_weight(self, edge: Edge, name: str) -> list[Symbol]:
        old_name = edge[0].name
        values = self._weights[old_name].asnumpy()
        if not np.isfinite(values).all():
            raise DataError(f"{old_name} holds NaN or an infinity, which no level stands for")
        names = name, f"{name}_min", f"{name}_max"
        variable = sym.Variable(name, shape=values.shape, dtype="int8")  # Concat infers neither
        if not self._is_channelwise or edge in self._single_ranged:
            self._weights.update(zip(names, _to_int8(values), strict=True))
            return [variable, *map(sym.Variable, names[1:])]
        reaches = np.abs(values).max(axis=tuple(range(1, values.ndim)), initial=0)
        levels = _to_int8((values.T / np.where(reaches, reaches, 1)).T)[0]
        self._weights.update(zip(names, (levels, array(-reaches), array(reaches)), strict=True))
        return [variable, *(sym.Variable(n, shape=reaches.shape) for n in names[1:])]


def _to_int8(values: Array) -> list[NDArray]:
    return list(nd.Custom(array(values), op_type=QUANTIZE, out_type="int8"))


def _quantized_positions(node: Operation, form: QuantizedForm) -> Sequence[int]:
    names = node.names.arguments
    if unknown := set(form.float_inputs) - {*names, *node.operator.declared_inputs}:
        raise ContractError(
            f"float_inputs names {sorted(unknown)}, which are no inputs of {node.operator.name}"
        )
    return [position for position, name in enumerate(names) if name not in form.float_inputs]


def _label(edge: Edge) -> str:
    node, index = edge
    return node.name if node.visible == 1 else node.output_name(index)


def _call(operator: str, inputs: Iterable[Symbol], name: str, /, **params: Any) -> list[Symbol]:
    return list(sym.Custom(*inputs, op_type=operator, name=name, **params))
