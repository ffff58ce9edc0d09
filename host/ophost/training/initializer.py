"""The first values of weights. Random ones follow `ophost.random.seed`."""

import json
import logging
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ophost import nd
from ophost.array.ndarray import NDArray
from ophost.errors import ContractError, ParameterError, ShapeError
from ophost.runtime.context import CPU
from ophost.runtime.dtypes import Array, Shape
from ophost.training.catalogue import Catalogue

__all__ = [
    "Bilinear",
    "Constant",
    "InitDesc",
    "Initializer",
    "LSTMBias",
    "Load",
    "MSRAPrelu",
    "Mixed",
    "Normal",
    "One",
    "Orthogonal",
    "Uniform",
    "Xavier",
    "Zero",
    "alias",
    "create",
    "register",
]

# The method that fills an array, by the ending of its name.
_METHODS = {
    ("weight", "parameters"): "_init_weight",
    ("bias",): "_init_bias",
    ("gamma",): "_init_gamma",
    ("beta",): "_init_beta",
    ("min", "moving_mean", "running_mean", "moving_inv_var", "moving_avg"): "_init_zero",
    ("max", "moving_var", "running_var"): "_init_one",
}


class InitDesc(str):
    """A variable's name, with its attributes."""

    attrs: Mapping[str, str]
    global_init: Any

    def __new__(
        cls, name: str, attrs: Mapping[str, str] | None = None, global_init: Any = None
    ) -> Self:
        self = super().__new__(cls, name)
        self.attrs, self.global_init = attrs or {}, global_init
        return self


class Initializer:
    """`init(name, array)` fills the array. A subclass defines `_init_weight(name, array)`.

    That serves the names that end in `weight`; a `bias` or `beta` gets zeros and a `gamma` ones.
    A variable's own `init` comes first. `kwargs` are the subclass's arguments, for `dumps`.
    """

    # Defaults, as subclasses do not always call __init__.
    _kwargs: Mapping[str, Any] = {}
    _verbose = False

    def __init__(self, **kwargs: Any) -> None:
        self._kwargs = kwargs

    def set_verbosity(
        self, verbose: bool = False, print_func: Callable[[NDArray], Any] | None = None
    ) -> Self:
        """Log `print_func(array)` for each array, by default its root mean square."""
        self._verbose = verbose
        self._print_func = print_func or (lambda x: np.sqrt(np.mean(np.square(x.asnumpy()))))
        return self

    def dumps(self) -> str:
        """The JSON from which `create` makes an equal initializer."""
        return json.dumps([type(self).__name__.lower(), self._kwargs], default=_as_lists)

    def __call__(self, desc: str, arr: NDArray) -> None:
        desc = desc if isinstance(desc, InitDesc) else InitDesc(desc)
        desc.global_init = desc.global_init or self
        if own := desc.attrs.get("__init__"):
            create(own)._init_weight(desc, arr)
        else:
            methods = (method for endings, method in _METHODS.items() if desc.endswith(endings))
            getattr(self, next(methods, "_init_default"))(desc, arr)
        if self._verbose:
            logging.info("Initialized %s: %s", desc, self._print_func(arr))

    def _init_weight(self, name: str, arr: NDArray) -> None:
        raise ContractError(f"{type(self).__name__} defines no _init_weight")

    def _init_zero(self, name: str, arr: NDArray) -> None:
        arr[:] = 0

    def _init_one(self, name: str, arr: NDArray) -> None:
        arr[:] = 1

    def _init_bilinear(self, name: str, arr: NDArray) -> None:
        height, width = _shape(name, arr, 4)[2:]
        reach = math.ceil(width / 2)
        centre = (2 * reach - 1 - reach % 2) / (2 * reach)
        arr[:] = np.outer(*(1 - abs(np.arange(n) / reach - centre) for n in (height, width)))

    _init_bias = _init_beta = _init_zero
    _init_gamma = _init_one

    def _init_default(self, name: str, arr: NDArray) -> None:
        raise ParameterError(
            f"cannot tell how to initialize {name!r}. If it is an input, put it in data_names or "
            "label_names. If it is learnt, end its name with weight, bias, gamma or beta, or make "
            "it with sym.Variable(name, init=...)."
        )


_catalogue = Catalogue(Initializer, "initializer")
register, alias, create = _catalogue.register, _catalogue.alias, _catalogue.create


def _as_lists(value: Any) -> Any:
    return (value.asnumpy() if isinstance(value, NDArray) else value).tolist()


def _shape(name: str, arr: NDArray, fewest_axes: int) -> Shape:
    if arr.ndim < fewest_axes:
        raise ShapeError(f"this initializer needs {fewest_axes} axes, but {name} is {arr.shape}")
    return arr.shape


def _one_of(parameter: str, value: str, *choices: str) -> str:
    if value not in choices:
        raise ParameterError(f"{parameter} should be one of {choices}, but is {value!r}")
    return value


def _draw(kind: str, scale: float, shape: Shape) -> Array:
    """On the CPU, so that a seed gives the same weights for every device."""
    if kind == "uniform":
        return np.asarray(nd.random.uniform(-scale, scale, shape=shape, ctx=CPU))
    return np.asarray(nd.random.normal(0, scale, shape=shape, ctx=CPU))


@register
@alias("zeros")
class Zero(Initializer):
    _init_weight = Initializer._init_zero


@register
@alias("ones")
class One(Initializer):
    _init_weight = Initializer._init_one


@register
class Bilinear(Initializer):
    """Kernels with which a Deconvolution interpolates."""

    _init_weight = Initializer._init_bilinear


@register
class Constant(Initializer):
    """A number, or an array that is broadcast."""

    def __init__(self, value: Any) -> None:
        super().__init__(value=value)
        self.value = value

    def _init_weight(self, name: str, arr: NDArray) -> None:
        arr[:] = self.value


@register
class Uniform(Initializer):
    """Uniform between `-scale` and `scale`."""

    def __init__(self, scale: float = 0.07) -> None:
        super().__init__(scale=scale)
        self.scale = scale

    def _init_weight(self, name: str, arr: NDArray) -> None:
        arr[:] = _draw("uniform", self.scale, arr.shape)


@register
class Normal(Initializer):
    """Normal, with mean 0 and standard deviation `sigma`."""

    def __init__(self, sigma: float = 0.01) -> None:
        super().__init__(sigma=sigma)
        self.sigma = sigma

    def _init_weight(self, name: str, arr: NDArray) -> None:
        arr[:] = _draw("normal", self.sigma, arr.shape)


@register
class Xavier(Initializer):
    """Uniform or gaussian, scaled by `sqrt(magnitude / fan)` for the fan "in", "out" or "avg"."""

    def __init__(
        self, rnd_type: str = "uniform", factor_type: str = "avg", magnitude: float = 3
    ) -> None:
        super().__init__(rnd_type=rnd_type, factor_type=factor_type, magnitude=magnitude)
        self.rnd_type = _one_of("rnd_type", rnd_type, "uniform", "gaussian")
        self.factor_type = _one_of("factor_type", factor_type, "avg", "in", "out")
        self.magnitude = float(magnitude)

    def _init_weight(self, name: str, arr: NDArray) -> None:
        outputs, inputs, *window = _shape(name, arr, 2)
        fan = {"in": inputs, "out": outputs, "avg": (inputs + outputs) / 2}[self.factor_type]
        scale = math.sqrt(self.magnitude / (fan * math.prod(window)))
        arr[:] = _draw(self.rnd_type, scale, arr.shape)


@register
class MSRAPrelu(Xavier):
    """He's initializer, for rectifiers whose negative side has this `slope`."""

    def __init__(self, factor_type: str = "avg", slope: float = 0.25) -> None:
        super().__init__("gaussian", factor_type, 2 / (1 + slope**2))
        self._kwargs = {"factor_type": factor_type, "slope": slope}


@register
class Orthogonal(Initializer):
    """`scale` times a random matrix whose rows, or else columns, are orthonormal."""

    def __init__(self, scale: float = 1.414, rand_type: str = "uniform") -> None:
        super().__init__(scale=scale, rand_type=rand_type)
        self.scale, self.rand_type = scale, _one_of("rand_type", rand_type, "uniform", "normal")

    def _init_weight(self, name: str, arr: NDArray) -> None:
        matrix = _draw(self.rand_type, 1, arr.shape).reshape(len(arr), -1)
        left, _, right = np.linalg.svd(matrix, full_matrices=False)
        arr[:] = self.scale * (left @ right).reshape(arr.shape)


@register
class LSTMBias(Initializer):
    """Zeros, but `forget_bias` for the second of the four gates. Give it to the bias's variable."""

    def __init__(self, forget_bias: float = 1.0) -> None:
        super().__init__(forget_bias=forget_bias)
        self.forget_bias = forget_bias

    def _init_weight(self, name: str, arr: NDArray) -> None:
        arr[:] = 0
        arr[len(arr) // 4 : len(arr) // 2] = self.forget_bias


class Mixed:
    """Uses the initializer of the first regular expression that matches a name."""

    def __init__(self, patterns: Sequence[str], initializers: Sequence[Any]) -> None:
        if len(patterns) != len(initializers):
            raise ParameterError("Mixed needs one initializer for each pattern")
        self.map = list(zip(map(re.compile, patterns), initializers, strict=True))

    def __call__(self, name: str, arr: NDArray) -> None:
        for pattern, initializer in self.map:
            if pattern.match(name):
                initializer(name, arr)
                return
        raise ParameterError(f"no pattern matches {name!r}. End the list with '.*'.")


class Load:
    """Takes values by name from a dict or a file, and leaves the others to `default_init`."""

    def __init__(self, param: Any, default_init: Any = None, verbose: bool = False) -> None:
        arrays = nd.load(param) if isinstance(param, str | os.PathLike) else param
        self.param = {re.sub("^(arg|aux):", "", name): x for name, x in arrays.items()}
        self.default_init, self.verbose = default_init, verbose

    def __call__(self, name: str, arr: NDArray) -> None:
        if name in self.param:
            if (found := self.param[name].shape) != arr.shape:
                raise ShapeError(f"{name} should be {arr.shape}, but is {found}")
            arr[:] = self.param[name]
        elif self.default_init is None:
            raise ParameterError(f"there is no value for {name!r}, and no default_init")
        else:
            self.default_init(name, arr)
        if self.verbose:
            logging.info(
                "Initialized %s by %s", name, "loading" if name in self.param else "default"
            )
