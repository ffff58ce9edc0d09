"""A tree of elementwise operators as one loop, with its gradients."""

import copy
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ophost import Array, Call, DType, Elementwise, Shape
from ophost_ops.bulk.blocks import Program
from ophost_ops.bulk.reduce import Reduction
from ophost_ops.bulk.tracing import Step, Trace, Traced, TracedCall
from ophost_ops.tensor.base import silently
from ophost_ops.tensor.summation import stretched_axes

# A formula's arrays are numbered from 0, and backward has these two as well.
GRAD, OUTPUT = -2, -1


@dataclass(frozen=True, eq=False)
class Tree:
    """An operator, on the results of others or on numbered arrays."""

    prop: Any
    operands: tuple["Tree | int", ...]

    def nodes(self) -> Iterator["Tree"]:
        for operand in self.operands:
            if isinstance(operand, Tree):
                yield from operand.nodes()
        yield self

    def leaves(self) -> set[int]:
        return {each for node in self.nodes() for each in node.operands if isinstance(each, int)}


class TracedTree:
    """The steps that give a tree's value and gradients. `fields` get their values in each call."""

    def __init__(self, tree: Tree, dtype: DType, fields: Sequence[str] = ()) -> None:
        self.trace = Trace(dtype)
        if fields:
            tree = Tree(copy.copy(tree.prop), tree.operands)
            for number, name in enumerate(fields):
                vars(tree.prop)[name] = self.trace.add("field", detail=number)
        self._tree = tree
        self._values: dict[Tree, Traced] = {}
        self.value = self._value(tree)

    def _value(self, node: Tree | int) -> Traced:
        if isinstance(node, int):
            return self.trace.add("array", detail=node)
        if node not in self._values:
            inputs = [self._value(operand) for operand in node.operands]
            if isinstance(node.prop, Elementwise):
                self._values[node] = self.trace.add("call", inputs, (node.prop, None))
            else:
                call = TracedCall(self.trace, len(inputs))
                self._values[node] = node.prop.forward(*inputs, call=call)
        return self._values[node]

    def gradients(self, has_output: bool = True) -> dict[int, Traced]:
        """By array, unless it is zero. What lies between the arrays and the output is redone."""
        found: dict[int, Traced] = {}

        def descend(node: Tree | int, grad: Traced) -> None:
            if isinstance(node, int):
                found[node] = found[node] + grad if node in found else grad
                return
            output = self._value(OUTPUT if has_output and node is self._tree else node)
            for operand, slope in zip(node.operands, self._slopes(node, grad, output), strict=True):
                if slope is not None:
                    descend(operand, slope)

        descend(self._tree, self._value(GRAD))
        return found

    def _slopes(self, node: Tree, grad: Traced, output: Traced) -> Sequence[Traced | None]:
        prop, count = node.prop, len(node.operands)
        known = [*map(self._value, node.operands), output]
        if isinstance(prop, Elementwise):
            named = dict(zip((*prop.arguments, "output"), known, strict=True))
            slopes: list[Traced | None] = [None] * count
            for index, derivative in enumerate(prop.scalar_derivatives):
                if derivative is not None:
                    reads = [grad, *(named[name] for name in prop.derivative_reads(index))]
                    slopes[index] = self.trace.add("call", reads, (prop, index))
            return slopes
        if prop.non_differentiable:
            return [None] * count
        _, *needs = prop.declare_backward_dependency([GRAD], list(range(count)), [count])
        found = prop.backward(grad, *(known[i] for i in needs), call=TracedCall(self.trace, count))
        return [found] if isinstance(found, Traced) else found


class _Slope(NamedTuple):
    """One elementwise gradient, which several arrays may have: both operands of a sum do."""

    program: Program | None  # None if it is the incoming gradient
    sums: dict[int, Reduction | None]  # for each of those arrays, what undoes its broadcast


class Formula:
    """A tree on arrays of fixed shapes.

    A branch that is smaller than the result is a formula of its own, computed once and broadcast.
    """

    def __init__(
        self,
        tree: Tree,
        shapes: Sequence[Shape],
        dtype: DType,
        fields: Sequence[str] = (),
        has_output: bool = True,
    ) -> None:
        self._inputs, self._dtype, self._has_output = list(shapes), dtype, has_output
        self.fields = fields
        self._leaves, self.shape = tree.leaves(), self._shape_of(tree)
        self._branches: dict[int, Formula] = {}
        self._tree = self._pruned(tree)
        branches = [branch.shape for branch in self._branches.values()]
        self._shapes = [*shapes, *branches, self.shape, self.shape]

    def _shape_of(self, tree: Tree) -> Shape:
        shapes = {self._inputs[leaf] for leaf in tree.leaves()}
        return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)

    def _pruned(self, node: Tree | int) -> Any:
        if isinstance(node, int):
            return node
        if math.prod(self._shape_of(node)) == math.prod(self.shape):
            return Tree(node.prop, tuple(map(self._pruned, node.operands)))
        number = len(self._inputs) + len(self._branches)
        self._branches[number] = Formula(node, self._inputs, self._dtype, has_output=False)
        return number

    @functools.cached_property
    def program(self) -> Program | None:
        """That of the value, or None if it has a step that no program can take."""
        traced = TracedTree(self._tree, self._dtype, self.fields)
        if not traced.trace.is_runnable(traced.value):
            return None
        return Program(traced.trace, traced.value, self._shapes, self.shape)

    @functools.cached_property
    def slopes(self) -> list[_Slope] | None:
        """The same for the gradients."""
        traced = TracedTree(self._tree, self._dtype, self.fields)
        trace, slopes = traced.trace, dict[int, _Slope]()
        for number, value in traced.gradients(self._has_output).items():
            if not trace.is_runnable(value):
                return None
            if (place := trace.place_of(value)) not in slopes:
                is_grad = trace.steps[place] == Step("array", (), GRAD)
                program = None if is_grad else Program(trace, value, self._shapes, self.shape)
                slopes[place] = _Slope(program, {})
            is_stretched = math.prod(self._shapes[number]) != math.prod(self.shape)
            axes = stretched_axes(self._shapes[number], self.shape)
            slopes[place].sums[number] = (
                Reduction("sum", self.shape, axes) if is_stretched else None
            )
        return list(slopes.values())

    def forward(self, inputs: Any, out: Array, call: Call, *fields: Sequence[float]) -> Array:
        if self._branches:
            inputs = [*inputs, *(each._value(inputs, call) for each in self._branches.values())]
        program: Any = self.program
        return program(inputs, out, *fields)  # type: ignore[no-any-return]

    def _value(self, inputs: Any, call: Call) -> Array:
        return self.forward(inputs, call.scratch(self.shape, self._dtype), call)

    def backward(
        self, grad: Array, inputs: Sequence[Any], output: Any, call: Call, *fields: Sequence[float]
    ) -> list[Any]:
        """The gradient of each input that `call` wants. Arrays that are not read may be None."""
        arrays = [*inputs, *[None] * len(self._branches), grad, output]
        grads: list[Any] = [None] * len(inputs)
        for slope in self.slopes or ():
            wanted = [number for number in slope.sums if self._is_wanted(number, call)]
            if not wanted:
                continue
            terms = grad
            if slope.program:
                for number in self._branches.keys() & slope.program.reads:
                    arrays[number] = self._branches[number]._value(inputs, call)
                terms = slope.program(arrays, call.scratch(self.shape, self._dtype), *fields)
                if len(wanted) > 1:
                    terms.setflags(write=False)  # the host then shares it, and makes no copy
            for number in wanted:
                shape, total = self._shapes[number], slope.sums[number]
                own = total(terms, call.scratch(shape, self._dtype), call) if total else terms
                found = {number: own.reshape(shape)}
                if branch := self._branches.get(number):
                    found = dict(enumerate(branch.backward(found[number], inputs, None, call)))
                for index, each in found.items():
                    grads[index] = _added(grads[index], each)
        return grads

    def _is_wanted(self, number: int, call: Call) -> bool:
        branch = self._branches.get(number)
        return any(map(call.wants, branch._leaves)) if branch else call.wants(number)


@silently
def _added(total: Array | None, term: Array | None) -> Any:
    return term if total is None else total if term is None else total + term
