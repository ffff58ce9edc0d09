"""Ask a prop for shapes and dtypes, and hold the given arrays to its answer."""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ophost.array.spec import Spec
from ophost.errors import ContractError, DTypeError, InputError, ShapeError
from ophost.runtime.dtypes import DType, Shape, as_dtype

if TYPE_CHECKING:
    from ophost.contract.prop import CustomOpProp

# None stands for an extent, or a whole shape, that is not known.
PartialShape = tuple[int | None, ...] | None


class Names(NamedTuple):
    arguments: list[str]
    outputs: list[str]
    states: list[str]

    @property
    def inputs(self) -> list[str]:
        return self.arguments + self.states


def names_of(prop: "CustomOpProp") -> Names:
    groups = []
    for method in ("list_arguments", "list_outputs", "list_auxiliary_states"):
        names = getattr(prop, method)()
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise ContractError(f"{method} should return a list of names, but gave {names!r}")
        groups.append(list(names))
    if not groups[1]:
        raise ContractError("list_outputs should name at least one output")
    return Names(*groups)


def check_input_count(names: Names, count: int) -> None:
    wanted = names.inputs
    if count != len(wanted):
        missing = f"; missing {', '.join(wanted[count:])}" if count < len(wanted) else ""
        raise InputError(
            f"expected {len(wanted)} inputs ({', '.join(wanted)}), but got {count}{missing}"
        )


def fits(shape: Shape, pattern: PartialShape) -> bool:
    if pattern is None:
        return True
    return len(shape) == len(pattern) and all(
        wanted is None or extent == wanted for extent, wanted in zip(shape, pattern, strict=True)
    )


def _as_shape(value: Any) -> PartialShape:
    if value is None:
        return None
    try:
        extents = [None if extent is None else _whole(extent) for extent in value]
    except TypeError:
        raise ContractError(f"infer_shape gave {value!r} where a shape should be") from None
    if any(extent is not None and extent < -1 for extent in extents):
        raise ShapeError(f"infer_shape gave the impossible shape {tuple(extents)}")
    return tuple(None if extent == -1 else extent for extent in extents)


def _whole(extent: Any) -> int:
    # Operators written for Python 2 divide with `/`.
    is_whole_float = isinstance(extent, float | np.floating) and float(extent).is_integer()
    return int(extent) if is_whole_float else operator.index(extent)


def _as_dtype(value: Any) -> DType | None:
    return None if value is None else as_dtype(value)


def _split(
    answer: Any, method: str, names: Names, convert: Callable[[Any], Any]
) -> tuple[list[Any], list[Any]]:
    """The entries for the inputs (states included) and for the outputs."""
    if not isinstance(answer, list | tuple) or len(answer) not in (2, 3):
        raise ContractError(
            f"{method} should return (inputs, outputs) or (inputs, outputs, auxiliary states), "
            f"but gave {answer!r}"
        )
    arguments, outputs, states = (*answer, ())[:3]
    groups = []
    for group, wanted in zip((arguments, outputs, states or None), names, strict=True):
        group = [None] * len(wanted) if group is None else group
        if not hasattr(group, "__len__") or len(group) != len(wanted):
            raise ContractError(f"{method} should give one entry for each of {wanted}, not {group}")
        groups.append([convert(entry) for entry in group])
    return groups[0] + groups[2], groups[1]


def ask_shapes(
    prop: "CustomOpProp", names: Names, shapes: Sequence[Shape | None]
) -> tuple[list[PartialShape], list[PartialShape]]:
    """What `infer_shape` makes of these inputs' shapes: theirs again, and the outputs'."""
    given = [prop._shape_argument(shape) for shape in shapes[: len(names.arguments)]]
    inputs, outputs = _split(prop.infer_shape(given), "infer_shape", names, _as_shape)
    return [shape or None for shape in inputs], [(1,) if s == () else s for s in outputs]


def ask_dtypes(
    prop: "CustomOpProp", names: Names, dtypes: Sequence[DType | None]
) -> tuple[list[DType | None], list[DType | None]]:
    """The same for `infer_type`."""
    given = [None if dtype is None else dtype.type for dtype in dtypes[: len(names.arguments)]]
    return _split(prop.infer_type(given), "infer_type", names, _as_dtype)


def infer_shapes(prop: "CustomOpProp", names: Names, specs: Sequence[Spec]) -> list[PartialShape]:
    """The shapes of the outputs."""
    inputs, outputs = ask_shapes(prop, names, [spec.shape for spec in specs])
    for name, spec, wanted in zip(names.inputs, specs, inputs, strict=True):
        if not fits(spec.shape, wanted):
            raise wrong_shape(prop, name, wanted, spec.shape)
    return outputs


def wrong_shape(
    prop: "CustomOpProp", name: str, wanted: PartialShape, found: PartialShape
) -> ShapeError:
    listed = ", ".join(f"{name}={text:.40}" for name, text in prop.kwargs.items())
    source = f" (with {listed})" if listed else ""
    return ShapeError(f"{name} should be {wanted}, but is {found}{source}")


def infer_dtypes(prop: "CustomOpProp", names: Names, specs: Sequence[Spec]) -> list[DType]:
    """The dtypes of the outputs."""
    inputs, outputs = ask_dtypes(prop, names, [spec.dtype for spec in specs])
    for name, spec, wanted in zip(names.inputs, specs, inputs, strict=True):
        if wanted is not None and spec.dtype != wanted:
            raise DTypeError(f"{name} should be {wanted}, but is {spec.dtype}. Use astype().")
    known = [dtype for dtype in outputs if dtype is not None]
    if len(known) < len(outputs):
        raise ContractError("infer_type should give a dtype for every output")
    return known
