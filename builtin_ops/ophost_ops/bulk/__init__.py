"""The tensor operators on large arrays, in one pass on the host's threads, and their fusion.

This is no family of its own. The families declare its classes by name, so that nothing here
is imported before an array is large or a graph is bound.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from ophost import Kernel, Shape

#: From this many elements on, the pool repays the dearer call.
LARGE = 1 << 15
#: The arrays that one elementwise program can read, as in blocks.h.
MOST_ARRAYS = 8
REALS = ("float32", "float64")

_ELEMENTWISE = """
    negative abs relu softsign square reciprocal sqrt rsqrt degrees radians sign rint logical_not
    clip hard_sigmoid smooth_l1 add_n
    broadcast_add elemwise_add _plus_scalar broadcast_mul elemwise_mul _mul_scalar
    broadcast_sub elemwise_sub _minus_scalar _rminus_scalar
    broadcast_div elemwise_div _div_scalar _rdiv_scalar
    broadcast_maximum _maximum _maximum_scalar broadcast_minimum _minimum _minimum_scalar
"""
_TESTS = (
    "equal not_equal greater greater_equal lesser lesser_equal logical_and logical_or logical_xor"
)
# These take so long for each element that the pool repays the call on far smaller arrays.
_COSTLY = """
    sigmoid exp expm1 log log1p log2 log10 cbrt rcbrt tan arcsin arccos arctan
    sinh cosh tanh arcsinh arccosh arctanh erf erfinv gammaln
    broadcast_mod _mod _mod_scalar _rmod_scalar broadcast_hypot _hypot _hypot_scalar
    broadcast_power _power _power_scalar _rpower_scalar
"""
_COSTLY_ACTIVATIONS = ("sigmoid", "softrelu", "tanh")


def _broadcasts_to_large(op: Any, shapes: Sequence[Shape], is_costly: bool = False) -> bool:
    is_costly = is_costly or getattr(op, "act_type", None) in _COSTLY_ACTIVATIONS
    extents = zip_longest(*map(reversed, shapes), fillvalue=1)
    fewest = LARGE // 8 if is_costly else LARGE
    return len(shapes) <= MOST_ARRAYS and math.prod(map(max, extents)) >= fewest


def _is_large(op: Any, shapes: Sequence[Shape]) -> bool:
    return bool(shapes) and math.prod(shapes[0]) >= LARGE


def _is_fairly_large(op: Any, shapes: Sequence[Shape]) -> bool:
    return bool(shapes) and math.prod(shapes[0]) >= LARGE // 8


def _has_long_steps(op: Any, shapes: Sequence[Shape]) -> bool:
    return _is_large(op, shapes) and math.prod(shapes[0][2:]) >= 8


def _are_large_together(op: Any, shapes: Sequence[Shape]) -> bool:
    return sum(map(math.prod, shapes)) >= LARGE


def _gives_large(op: Any, shapes: Sequence[Shape]) -> bool:
    return len(shapes) == len(op.arguments) and math.prod(op.output_shape(*shapes)) >= LARGE


def _kernels(
    names: str, target: str, when: Callable[..., bool], dtypes: Any = None
) -> Iterator[Kernel]:
    for name in names.split():
        yield Kernel(name, f"{__name__}.{target}", dtypes=dtypes, when=when)


def elementwise_kernels(names: str) -> Iterator[Kernel]:
    return _kernels(names, "elementwise:InBlocks", _broadcasts_to_large, REALS)


def regression_kernels() -> Iterator[Kernel]:
    names = "LinearRegressionOutput LogisticRegressionOutput MAERegressionOutput"
    return _kernels(names, "layers:Regression", _is_fairly_large, REALS)


def sequence_kernels() -> Iterator[Kernel]:
    return _kernels("SequenceMask", "layers:SequenceMask", _has_long_steps, REALS)


def tensor_kernels() -> Iterator[Kernel]:
    yield from elementwise_kernels(_ELEMENTWISE)
    for name in _TESTS.split():
        yield from elementwise_kernels(f"broadcast_{name} _{name} _{name}_scalar")
    repays = functools.partial(_broadcasts_to_large, is_costly=True)
    yield from _kernels(_COSTLY, "elementwise:InBlocks", repays, REALS)
    yield from _kernels("sin cos", "elementwise:InBlocks", repays, ("float64",))
    for name in ("sum", "mean", "max", "min"):
        yield from _kernels(name, f"reductions:{name.title()}", _is_large, REALS)
    yield from _kernels("_copy BlockGrad Reshape Flatten expand_dims", "movement:Copy", _is_large)
    yield from _kernels("Cast", "movement:Cast", _is_large)
    permutations = "transpose SwapAxis depth_to_space space_to_depth"
    yield from _kernels(permutations, "movement:Permute", _is_large)
    repetitions = "broadcast_to broadcast_axis broadcast_like tile repeat"
    yield from _kernels(repetitions, "movement:Repeat", _gives_large)
    yield from _kernels("slice slice_axis slice_like reverse", "movement:Slice", _gives_large)
    yield from _kernels("Concat stack", "movement:Join", _are_large_together)
    yield from _kernels("SliceChannel", "movement:Split", _is_large)
