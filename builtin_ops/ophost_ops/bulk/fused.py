"""The operator that stands for a tree of elementwise operators."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np

from ophost import (
    FLOATS,
    Array,
    ArrayOp,
    Call,
    DataError,
    DType,
    Elementwise,
    Param,
    ParameterError,
    Sample,
    Shape,
    ShapeError,
    UnsupportedError,
    nd,
    sym,
)
from ophost_ops.bulk import MOST_ARRAYS
from ophost_ops.bulk.formula import OUTPUT, Formula, TracedTree, Tree
from ophost_ops.tensor.binary import BroadcastOp, ScalarOp
from ophost_ops.tensor.joining import AddN
from ophost_ops.tensor.piecewise import Clip, HardSigmoid, SmoothL1
from ophost_ops.tensor.unary import UnaryOp

MOST_INPUTS = MOST_ARRAYS - 2  # backward also reads the output and its gradient
MOST_OPERATORS = 16
_TRACEABLE = (UnaryOp, BroadcastOp, ScalarOp, AddN, Clip, HardSigmoid, SmoothL1)


def is_elementwise(prop: Any) -> bool:
    """Whether its code is ours. Someone else's subclass may do anything."""
    kind = type(prop)
    if isinstance(prop, Elementwise):
        return kind.__bases__ == (Elementwise,)
    return isinstance(prop, _TRACEABLE) and kind.__module__.startswith("ophost_ops.")


def has_gradient(prop: Any) -> bool:
    return not isinstance(prop, Elementwise) or bool(prop.scalar_derivatives)


class _Parsed:
    """A formula's tree, and what backward needs of it."""

    def __init__(self, formula: str) -> None:
        self.names: dict[Tree, str] = {}  # the operator of each node
        try:
            tree = _tree_of(json.loads(formula), self.names)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ParameterError(f"formula should be JSON, but {error}") from None
        if isinstance(tree, int) or len(self.names) > MOST_OPERATORS:
            raise ParameterError(f"formula should have from 1 to {MOST_OPERATORS} operators")
        numbers = range(max(tree.leaves()) + 1)
        if len(tree.leaves()) != len(numbers):
            raise ParameterError(f"formula should read each input, but is {formula}")
        self.tree, self.inputs = tree, [f"arg{number}" for number in numbers]
        self.has_gradient = all(has_gradient(node.prop) for node in self.names)
        traced = TracedTree(tree, np.dtype(np.float32))
        trace, gradients = traced.trace, traced.gradients() if self.has_gradient else {}
        steps = [trace.steps[at] for each in gradients.values() for at in trace.needed_for(each)]
        read = {step.detail for step in steps if step.primitive == "array"}
        self.kept = [number for number in (*numbers, OUTPUT) if number in read]
        self.constant_inputs = tuple(
            self.inputs[number]
            for number in numbers
            if self.has_gradient and number not in gradients
        )


class FusedElementwise(ArrayOp):
    """Several elementwise operators in one loop. A graph pass puts it in their place.

    `formula` is JSON. A term is the number of an input, or `[operator, parameters, *terms]`.

    >>> formula = '["relu", {}, ["_minus_scalar", {"scalar": 1}, 0]]'
    >>> nd._fused_elementwise(nd.array([0, 3]), formula=formula).asnumpy().tolist()
    [0.0, 2.0]
    """

    formula: Annotated[str, Param("The operators, the last one outermost.")]
    arguments = tuple(f"arg{number}" for number in range(MOST_INPUTS))
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True

    def validate(self) -> None:
        vars(self)["_parsed"] = _Parsed(self.formula)

    @property
    def _own(self) -> "_Parsed":
        return vars(self)["_parsed"]  # type: ignore[no-any-return]

    def list_arguments(self) -> list[str]:
        return list(self._own.inputs)

    @property
    def non_differentiable(self) -> tuple[str, ...]:  # type: ignore[override]
        return self._own.constant_inputs

    @property
    def backward_needs(self) -> Sequence[str]:
        return [[*self._own.inputs, "output"][number] for number in self._own.kept]

    @property
    def same_shape(self) -> bool:  # type: ignore[override]
        return all(node.prop.same_shape for node in self._own.names)

    @property
    def inplace(self) -> tuple[tuple[str, str], ...]:  # type: ignore[override]
        if any(isinstance(node.prop, Elementwise) for node in self._own.names):
            return ()  # forward may need the inputs again
        return tuple((name, "output") for name in self._own.inputs)

    def infer_shape(self, in_shape: Any) -> Any:
        if self.same_shape:
            shape = next(shape for shape in in_shape if shape is not None)
            return [shape] * len(in_shape), [shape], []
        return in_shape, [None if None in in_shape else _shape_of(self._own.tree, in_shape)], []

    def infer_type(self, in_type: Any) -> Any:
        known = next((dtype for dtype in in_type if dtype is not None), None)
        return super().infer_type([known] * len(in_type))

    def prepare(self, in_shapes: list[Shape], in_dtypes: list[DType]) -> Formula:
        if not can_run(self._own.tree, in_dtypes[0]):
            raise UnsupportedError(f"no one loop computes {self.formula} in {in_dtypes[0]}")
        return Formula(self._own.tree, in_shapes, in_dtypes[0])

    def forward(self, *arguments: Array, call: Call) -> Any:
        data = arguments[: len(call.in_shapes)]
        try:
            return call.prepared.forward(data, call.output(), call)
        except DataError:
            # An author's function has raised. Run alone, it tells what.
            self._one_by_one(self._own.tree, data)
            raise

    def _one_by_one(self, node: Tree | int, data: Sequence[Array]) -> Any:
        if isinstance(node, int):
            return data[node]
        inputs = [self._one_by_one(operand, data) for operand in node.operands]
        return nd.Custom(*inputs, op_type=self._own.names[node], **node.prop.kwargs)

    def backward(self, grad: Array, *needs: Array, call: Call) -> Any:
        if not self._own.has_gradient:
            return super().backward()
        kept = dict(zip(self._own.kept, needs, strict=True))
        inputs = [kept.get(number) for number in range(len(self._own.inputs))]
        grads = call.prepared.backward(grad, inputs, kept.get(OUTPUT), call)
        return grads + [None] * (MOST_INPUTS - len(grads))

    @classmethod
    def samples(cls, rng: np.random.Generator) -> Iterator[Sample]:
        data, bias = rng.normal(size=(2, 3, 4)), rng.normal(size=(3, 1))
        shifted = ["broadcast_add", {}, ["_mul_scalar", {"scalar": 3}, 0], ["square", {}, 1]]
        formula = json.dumps(["elemwise_mul", {}, ["softsign", {}, shifted], 0])
        yield Sample("a tree", [data, bias], {"formula": formula})
        yield Sample("shapes differ", [bias, data], {"formula": formula}, raises=ShapeError)
        yield Sample("not JSON", [data], {"formula": "relu(x)"}, raises=ParameterError)
        yield Sample("a sum", [data], {"formula": '["sum", {}, 0]'}, raises=ParameterError)


def can_run(tree: Tree, dtype: DType) -> bool:
    traced = TracedTree(tree, dtype)
    is_differentiable = all(has_gradient(node.prop) for node in tree.nodes())
    gradients = traced.gradients().values() if is_differentiable else ()
    return all(map(traced.trace.is_runnable, (traced.value, *gradients)))


def _tree_of(term: Any, names: dict[Tree, str]) -> Tree | int:
    """The tree of a formula. `names` gets the operator of each of its nodes."""
    match term:
        case int() if 0 <= term < MOST_INPUTS:
            return int(term)
        case [str(name), dict(params), *terms] if 0 < len(terms) <= MOST_INPUTS:
            operands = tuple(_tree_of(each, names) for each in terms)
            inputs = [sym.Variable("x")] * len(terms)
            node = sym.Custom(*inputs, **params | {"op_type": name, "name": "x"}).node
            if node and is_elementwise(node.prop) and len(node.inputs) == len(terms):
                tree = Tree(node.prop, operands)
                names[tree] = name
                return tree
    raise ParameterError(
        f"each term of formula should be a number below {MOST_INPUTS} or an elementwise "
        f"[operator, parameters, *terms], but one is {term}"
    )


def _shape_of(node: Tree | int, shapes: Sequence[Shape]) -> Shape:
    if isinstance(node, int):
        return tuple(shapes[node])
    given = [_shape_of(operand, shapes) for operand in node.operands]
    wanted, (result,), _ = node.prop.infer_shape(given)
    if list(wanted) != given:
        raise ShapeError(f"{type(node.prop).__name__} needs one shape, but has {given}")
    return tuple(result)
