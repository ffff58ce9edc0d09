"""The one table in which the host names operators: those behind `+`, `x.sum()` and the like."""

from typing import NamedTuple

import numpy as np


class Binary(NamedTuple):
    """An operation on two arrays or symbols, of which either may be a number."""

    function: str  # its name in `nd`
    special: str | None  # its special method, without underscores
    ufunc: np.ufunc
    broadcast: str  # between arrays
    same_shape: str  # between symbols
    number_last: str
    number_first: str


def _arithmetic(
    function: str, special: str | None, ufunc: np.ufunc, stem: str, old: str, reflected: str
) -> Binary:
    # By their oldest names, after which MXNet names a graph's nodes: `_plusscalar0`.
    scalars = f"_{old}Scalar", f"_{reflected}Scalar"
    return Binary(function, special, ufunc, f"broadcast_{stem}", f"_{old}", *scalars)


def _test(name: str, special: str | None, ufunc: np.ufunc, reflected: str | None = None) -> Binary:
    scalars = f"_{name}_scalar", f"_{reflected or name}_scalar"
    return Binary(name, special, ufunc, f"broadcast_{name}", f"_{name}", *scalars)


BINARY = [
    _arithmetic("add", "add", np.add, "add", "Plus", "Plus"),
    _arithmetic("subtract", "sub", np.subtract, "sub", "Minus", "RMinus"),
    _arithmetic("multiply", "mul", np.multiply, "mul", "Mul", "Mul"),
    _arithmetic("divide", "truediv", np.divide, "div", "Div", "RDiv"),
    _arithmetic("modulo", "mod", np.mod, "mod", "Mod", "RMod"),
    _arithmetic("power", "pow", np.power, "power", "Power", "RPower"),
    _arithmetic("maximum", None, np.maximum, "maximum", "Maximum", "Maximum"),
    _arithmetic("minimum", None, np.minimum, "minimum", "Minimum", "Minimum"),
    _arithmetic("hypot", None, np.hypot, "hypot", "Hypot", "Hypot"),
    _test("equal", "eq", np.equal),
    _test("not_equal", "ne", np.not_equal),
    _test("greater", "gt", np.greater, "lesser"),
    _test("greater_equal", "ge", np.greater_equal, "lesser_equal"),
    _test("lesser", "lt", np.less, "greater"),
    _test("lesser_equal", "le", np.less_equal, "greater_equal"),
    _test("logical_and", None, np.logical_and),
    _test("logical_or", None, np.logical_or),
    _test("logical_xor", None, np.logical_xor),
]
NUMBERS = (int, float, np.integer, np.floating, np.bool_)

# `x.name(...)` is `nd.name(x, ...)`.
METHODS = """
    abs arccos arccosh arcsin arcsinh arctan arctanh argmax argmax_channel argmin argsort
    broadcast_axes broadcast_like broadcast_to cbrt ceil clip cos cosh degrees depth_to_space diag
    exp expand_dims expm1 fix flatten flip floor log log10 log1p log2 log_softmax max mean min
    nanprod nansum norm one_hot ones_like pad pick prod radians rcbrt reciprocal relu repeat
    reshape_like rint round rsqrt shape_array sigmoid sign sin sinh size_array slice slice_axis
    slice_like softmax softmin sort space_to_depth split sqrt square squeeze sum swapaxes take tan
    tanh tile topk transpose trunc zeros_like
""".split()  # noqa: SIM905
UNARY = {"__neg__": "negative", "__abs__": "abs"}
# The methods that an array has without an operator, and the functions that make one.
SYMBOL_METHODS = {"reshape": "reshape", "astype": "cast"}
SYMBOL_CREATORS = {n: f"_{n}" for n in ("zeros", "ones", "full", "arange", "linspace", "eye")}
CONCATENATE, TRANSPOSE = "Concat", "transpose"
# What `quantize_model` puts round the quantized forms that operators declare.
QUANTIZE, DEQUANTIZE = "_contrib_quantize_v2", "_contrib_dequantize"
REQUANTIZE = "_contrib_requantize"


class Sampler(NamedTuple):
    """The operators behind a function of `random`."""

    from_numbers: str
    from_arrays: str | None
    parameters: list[str]


SAMPLERS = {
    kind: Sampler(f"_random_{kind}", f"_sample_{kind}", parameters.split())
    for kind, parameters in {
        "uniform": "low high",
        "normal": "loc scale",
        "gamma": "alpha beta",
        "exponential": "lam",
        "poisson": "lam",
        "negative_binomial": "k p",
        "generalized_negative_binomial": "mu alpha",
    }.items()
} | {"randint": Sampler("_random_randint", None, ["low", "high"])}
MULTINOMIAL, SHUFFLE = "_sample_multinomial", "_shuffle"
