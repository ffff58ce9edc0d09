"""Spread what is known of shapes or dtypes through a graph, until nothing more follows."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from ophost.contract.array_op import ArrayOp
from ophost.contract.inference import PartialShape, ask_dtypes, ask_shapes, wrong_shape
from ophost.dispatch.keys import remember
from ophost.errors import DTypeError, OphostError, ShapeError
from ophost.graph.indexed import IndexedGraph
from ophost.graph.node import Operation
from ophost.graph.open_extents import probed_shapes
from ophost.runtime.dtypes import FLOAT16, FLOAT32, FLOATS, DType, as_dtype

_Fact = TypeVar("_Fact")
_BYTES = {as_dtype("int8"), as_dtype("uint8")}
_MANY_INPUTS = 16
_MOST_ANSWERS = 64  # of one prop


class _Propagation(Generic[_Fact]):
    """A node is visited again whenever something is learnt of one of its inputs or outputs."""

    def __init__(self, graph: IndexedGraph) -> None:
        self.graph = graph
        self.facts: list[Any] = [None] * graph.size
        self._slots, self._neighbours = graph.neighbourhood
        # Errors from nodes that were asked with some inputs unknown, which may be the only cause.
        self.deferred: dict[Operation, Exception] = {}
        # Set once all that is certain has been drawn, to go on with what is merely likely.
        self.is_guessing = False
        # A node of many inputs waits for the others, or it would be visited for each input's news.
        self._queues: tuple[deque[Operation], deque[Operation]] = deque(), deque()
        self._queued: set[Operation] = set()
        self.revisit(graph.operations)

    def learn(self, slot: int, fact: _Fact) -> None:
        self.facts[slot] = fact
        self.revisit(self._neighbours[slot])

    def revisit(self, nodes: Iterable[Operation]) -> None:
        for node in nodes:
            if node not in self._queued:
                self._queued.add(node)
                self._queues[len(node.inputs) > _MANY_INPUTS].append(node)

    def settle(self) -> None:
        facts = self.facts
        while queue := self._queues[0] or self._queues[1]:
            node = queue.popleft()
            slots, answers = self._slots[node], self._answers(node)
            before = tuple(map(facts.__getitem__, slots))
            if after := answers.get(before):
                self.deferred.pop(node, None)
                for slot, old, new in zip(slots, before, after, strict=True):
                    if new is not None and (old is None or old != new):
                        self.learn(slot, new)
            else:
                self._visit_on_host(node)
                if node not in self.deferred:
                    if len(answers) >= _MOST_ANSWERS:
                        answers.clear()
                    answers[before] = self.known(slots)
            self._queued.remove(node)  # only now, so that it is not queued for its own news

    def _answers(self, node: Operation) -> dict[tuple[Any, ...], list[Any]]:
        """What visits to nodes with this prop have made of the facts around them, in any graph."""
        slots = self._slots[node]
        if self.is_guessing or len(slots) > _MANY_INPUTS or len(set(slots)) < len(slots):
            return {}
        key, cache = (type(self), id(node.prop)), node.operator.host._plans
        found: tuple[object, dict[tuple[Any, ...], list[Any]]] | None = cache.get(key)
        if found is None:
            found = node.prop, {}  # which keeps its id in use
            remember(cache, key, found)
        return found[1]

    def _visit_on_host(self, node: Operation) -> None:
        try:
            with node.operator.host:
                self.visit(node, self.graph.inputs[node], self.graph.outputs(node))
        except Exception as error:
            node.explain(error, "the inference")
            raise

    def visit(self, node: Operation, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        raise NotImplementedError

    def known(self, slots: Iterable[int]) -> list[Any]:
        return [self.facts[slot] for slot in slots]


def is_complete(shape: PartialShape) -> bool:
    return shape is not None and None not in shape


def open_shape(node: Operation) -> PartialShape:
    """The output's shape, if a parameter gives it with extents left for the graph to infer."""
    field = node.prop.shape_parameter if isinstance(node.prop, ArrayOp) else None
    shape = getattr(node.prop, field) if field else ()
    return tuple(extent or None for extent in shape) if shape and 0 in shape else None


class _Shapes(_Propagation[PartialShape]):
    def merged(self, slot: int, shape: PartialShape) -> PartialShape:
        """What is known of a slot together with `shape`, or None if they conflict."""
        old = self.facts[slot] or shape
        if old is None or shape is None or len(old) != len(shape):
            return None
        pairs = list(zip(old, shape, strict=True))
        if any(a != b and None not in (a, b) for a, b in pairs):
            return None
        return tuple(b if a is None else a for a, b in pairs)

    def _merge(self, node: Operation, slots: Sequence[int], shapes: Sequence[Any]) -> None:
        for name, slot, shape in zip(
            node.names.inputs + node.names.outputs, slots, shapes, strict=True
        ):
            if shape is None or shape == self.facts[slot]:
                continue
            merged = self.merged(slot, tuple(shape))
            if merged is None:
                raise wrong_shape(node.prop, name, tuple(shape), self.facts[slot])
            if merged != self.facts[slot]:
                self.learn(slot, merged)

    def visit(self, node: Operation, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        slots = [*inputs, *outputs]
        if declared := open_shape(node):
            self._merge(node, slots, [None] * len(inputs) + [declared])
            return
        if not all(map(is_complete, self.known(inputs))):
            for _ in range(2):  # what the first round tells the inputs may tell the outputs more
                if refined := node.prop.refine_shapes(self.known(inputs), self.known(outputs)):
                    self._merge(node, slots, [*refined[0], *refined[1]])
        self._ask(node, inputs, outputs)
        if self.is_guessing and isinstance(node.prop, ArrayOp):
            known = self.known(inputs)
            is_open = any(shape and None in shape for shape in known)
            if is_open and (shapes := probed_shapes(node, known, self.known(outputs))):
                self._merge(node, slots, shapes)
                self._ask(node, inputs, outputs)

    def _ask(self, node: Operation, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        while True:
            given = [shape if is_complete(shape) else None for shape in self.known(inputs)]
            arguments = given[: len(node.names.arguments)]
            if arguments and arguments[0] is None:
                return
            try:
                deduced, results = ask_shapes(node.prop, node.names, given)
            except Exception as error:
                if None not in arguments:
                    raise
                self.deferred[node] = error
                return
            self.deferred.pop(node, None)
            if None in arguments and not isinstance(node.prop, ArrayOp):
                # It was given empty shapes for the unknown ones, and may have built on them.
                results = [s if self.is_guessing and s != (1,) else None for s in results]
            self._merge(node, [*inputs, *outputs], [*deduced, *results])
            # Asked once more if that completed its arguments, which it has not yet seen together.
            if None not in arguments or not all(
                map(is_complete, self.known(inputs[: len(arguments)]))
            ):
                return


def infer_shapes(
    graph: IndexedGraph, given: Mapping[str, PartialShape], partial: bool = False
) -> list[PartialShape]:
    """The shape of every slot. A given shape replaces the one that a variable was declared with."""
    shapes = _Shapes(graph)
    defaults = {}
    for name, slot in graph.variable_slots.items():
        shapes.facts[slot] = given.get(name)
        if shapes.facts[slot] is None and (stored := graph.variables[name].stored_shape()):
            if graph.follows_batch(name):
                defaults[slot] = stored  # of the batch size in training, which may differ now
            else:
                shapes.facts[slot] = stored
    shapes.settle()
    for slot, stored in defaults.items():
        if not is_complete(shapes.facts[slot]) and (merged := shapes.merged(slot, stored)):
            shapes.learn(slot, merged)
            shapes.settle()
    if not all(map(is_complete, shapes.facts)):
        shapes.is_guessing = True
        shapes.revisit(graph.operations)
        shapes.settle()
    # With every variable known, what is left open depends on the values, and is no fault.
    if all(map(is_complete, shapes.known(graph.variable_slots.values()))):
        return shapes.facts
    for node, error in shapes.deferred.items():
        tripped_on_none = isinstance(node.prop, ArrayOp) and isinstance(error, TypeError)
        if isinstance(error, OphostError) or not (partial or tripped_on_none):
            node.explain(error, "infer_shape")
            raise error
    return shapes.facts


def require_shapes(graph: IndexedGraph, shapes: list[PartialShape]) -> None:
    unknown = [name for name, slot in graph.variable_slots.items() if not is_complete(shapes[slot])]
    if unknown:
        raise ShapeError(f"the shape of {', '.join(unknown[:10])} cannot be inferred. Give it.")


class _DTypes(_Propagation[DType]):
    def visit(self, node: Operation, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        # As with shapes, an operator is never asked without its first input.
        if (
            inputs
            and self.facts[inputs[0]] is None
            and not self._work_backwards(node, inputs, outputs)
        ):
            return
        slots, given = [*inputs, *outputs], self.known(inputs)
        is_open = any(dtype is None for dtype in given[: len(node.names.arguments)])
        try:
            deduced, results = ask_dtypes(node.prop, node.names, given)
        except Exception:
            if not is_open:
                raise
            deduced, results = [None] * len(inputs), [None] * len(outputs)
        names = node.names.inputs + node.names.outputs
        for name, slot, dtype in zip(names, slots, [*deduced, *results], strict=True):
            if dtype is not None and self.facts[slot] is None:
                self.learn(slot, dtype)
            elif dtype is not None and self.facts[slot] != dtype:
                raise DTypeError(f"{name} should be {dtype}, but is {self.facts[slot]}")

    def _work_backwards(
        self, node: Operation, inputs: Sequence[int], outputs: Sequence[int]
    ) -> bool:
        """The first input has a dtype if just one gives what is known of the others."""
        known = self.known([*inputs, *outputs])
        candidates = {dtype for dtype in known if dtype is not None}
        if candidates & _BYTES:  # quantized operators mix the two
            candidates |= _BYTES
        fitting = (
            [d for d in candidates | set(FLOATS) if self._fits(node, d, known)]
            if candidates
            else []
        )
        if len(fitting) == 1:
            self.learn(inputs[0], fitting[0])
        return len(fitting) == 1

    def _fits(self, node: Operation, first: DType, known: list[Any]) -> bool:
        try:
            deduced, results = ask_dtypes(node.prop, node.names, [first, *known[1:]])
        except Exception:  # any refusal rules this dtype out
            return False
        pairs = zip([*deduced, *results], known, strict=True)
        return all(a is None or b is None or a == b for a, b in pairs)


def _likely_dtype(name: str, beside: Sequence[DType | None], default: DType | None) -> DType | None:
    """An input that may have any dtype, such as a label, takes that of the data beside it."""
    known = [dtype for dtype in beside if dtype is not None]
    guess = next((dtype for dtype in known if dtype.kind == "f"), FLOAT32) if known else default
    # float16 would round an index above 2048. A label has the data's dtype in MXNet even so.
    return FLOAT32 if guess == FLOAT16 and "label" not in name else guess


def infer_dtypes(
    graph: IndexedGraph, given: Mapping[str, DType | None], default: DType | None = None
) -> list[DType | None]:
    """The dtype of every slot. `default` goes to the variables that nothing else decides."""
    dtypes = _DTypes(graph)
    for name, slot in graph.variable_slots.items():
        dtype = given.get(name)
        dtypes.facts[slot] = graph.variables[name].stored_dtype() if dtype is None else dtype
    dtypes.settle()
    variables = set(graph.variable_slots.values())
    for node in graph.operations:
        names = node.names.inputs
        for position, slot in enumerate(graph.inputs[node]):
            if dtypes.facts[slot] is None and slot in variables:
                beside = dtypes.known(graph.inputs[node][:8])
                guess = _likely_dtype(names[position], beside, default)
                if guess is not None:
                    dtypes.learn(slot, guess)
                    dtypes.settle()
    for slot in variables:
        dtypes.facts[slot] = default if dtypes.facts[slot] is None else dtypes.facts[slot]
    return dtypes.facts
