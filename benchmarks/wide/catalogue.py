"""Make the rows of every operator of the host, by scaling its samples."""

import dataclasses
import math
import warnings

import numpy as np

import ophost
from ophost.testing import all_samples
from ophost.testing import subject as checked
from wide.cases import Case, Input, tiled, uniform
from wide.recipes import INTERNAL, RECIPES, VARIANTS, creation, odd

_TRIAL_EXTENT = 101  # a prime, which an axis that must be a multiple of something refuses
_WHOLE_NUMBERS = ("label", "index", "indices", "k")


def public_operators():
    host = ophost.current_host()
    names = (name for name in host.operators() if host.describe(name).name == name)
    return [name for name in names if not name.startswith(INTERNAL)]


def _plain(value):
    """Without NumPy's types, which a peer's NumPy might not unpickle."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


class Subject:
    """One sample of an operator, and the calls that it scales to."""

    def __init__(self, op, sample, changes=None):
        self.op, self.sample = op, sample
        self.values = [np.array(x, ndmin=1) for x in sample.inputs]
        given = {**sample.params, **(changes or {})}
        self.params = {name: _plain(value) for name, value in given.items() if name != "ctx"}
        self.described = ophost.current_host().describe(op)
        self.variables = [f"input{index}" for index in range(len(self.values))]
        declared = self.described.arguments or ()
        self.names = [*declared, *self.variables[len(declared) :]]

    def _symbol(self, params):
        return getattr(ophost.sym, self.op)(*map(ophost.sym.var, self.variables), **params)

    def _infer(self, symbol, shapes):
        """The inputs' shapes, and the elements in the largest array. None if they are refused."""
        known = {name: shape for name, shape in zip(self.variables, shapes, strict=False) if shape}
        try:
            with warnings.catch_warnings(action="ignore"):  # of shapes that it cannot deduce
                arguments, outputs, states = symbol.infer_shape(**known)
        except ophost.OphostError:
            return None
        if arguments is None:
            return None
        inputs = [*arguments, *states]
        return inputs, max(math.prod(n or 1 for n in shape) for shape in (*inputs, *outputs))

    def _with_extents(self, symbol, extents):
        shapes = [tuple(extents.get(n, n) for n in x.shape) for x in self.values]
        return self._infer(symbol, shapes) or self._infer(symbol, shapes[:1])

    def _grown(self, elements):
        """Axes of one length grow together, since samples give unrelated axes different lengths."""
        symbol, free = self._symbol(self.params), {}
        for extent in dict.fromkeys(n for x in self.values for n in x.shape if n > 1):
            if self._with_extents(symbol, free | {extent: _TRIAL_EXTENT}):
                free[extent] = _TRIAL_EXTENT
        low, high, best = 1, elements, None
        while free and high > 1.02 * low:
            factor = math.sqrt(low * high)
            found = self._with_extents(symbol, {n: odd(n * factor) for n in free})
            if found and found[1] <= 1.1 * elements:
                low, best = factor, found
            else:
                high = factor
        return best[0] if best and best[1] > elements / 4 else None

    def _like_sample(self, index, shape):
        values = self.values[index]
        # Indices come in the row's float dtype, as MXNet's operators expect them.
        is_index = values.dtype == np.int64 or (self.op.endswith("_like") and index > 0)
        dtype = None if is_index or values.dtype.kind == "f" else values.dtype.name
        if shape == values.shape or self._is_whole(index):
            return Input(shape, tiled, (values.ravel().tolist(), values.shape), dtype)
        finite = values[np.isfinite(values)]
        return Input(shape, uniform, (float(finite.min()), float(finite.max())), dtype)

    def _is_whole(self, index):
        values = self.values[index]
        is_named = self.names[index] in _WHOLE_NUMBERS and (values == values.round()).all()
        return values.dtype.kind != "f" or is_named

    def scaled(self, elements, by_recipe):
        """The inputs and parameters of a call of about this size, or None if there is none."""
        recipe = RECIPES.get(self.op) if by_recipe else None
        if not self.values and "shape" in self.described.parameters:
            recipe = creation
        given, params = [], self.params
        if elements is None:
            shapes = [x.shape for x in self.values]
        elif recipe:
            given, changes = recipe(elements)
            params = params | changes
            shapes = [x.shape if isinstance(x, Input) else x for x in given]
            if len(given) < len(self.values):
                shapes, _ = self._infer(self._symbol(params), shapes) or (None, 0)
        else:
            shapes = self._grown(elements)
        if shapes is None:
            return None
        special = {index: x for index, x in enumerate(given) if isinstance(x, Input)}
        return [special.get(i) or self._like_sample(i, s) for i, s in enumerate(shapes)], params

    def in_dtype(self, inputs, params, dtype):
        """The parameters of the call in this dtype, or None if the operator has no such call."""
        if self.op == "Cast":
            params = params | {"dtype": "float64" if dtype == "float32" else "float32"}
        elif not inputs and "dtype" in self.described.parameters and "randint" not in self.op:
            params = params | {"dtype": dtype}
        elif all(x.dtype for x in inputs):
            return params if dtype == "float32" else None
        types = {name: x.dtype or dtype for name, x in zip(self.variables, inputs, strict=True)}
        try:
            self._symbol(params).infer_type(**types)
        except ophost.OphostError:
            return None
        return params

    def differentiable(self):
        operator = ophost.current_host()._resolve_op_type(self.op)
        varied = checked.Subject(operator, self.sample).varied
        return tuple(i for i in varied if not self._is_whole(i) and self.names[i] != "label")

    def cases(self, variant, sizes, dtypes, by_recipe=True):
        wrt = self.differentiable()
        for size, elements in sizes.items():
            call = self.scaled(elements, by_recipe)
            for dtype in dtypes if call else ():
                if (params := self.in_dtype(*call, dtype)) is not None:
                    case = Case(self.op, variant, size, dtype, call[0], params)
                    yield case
                    if wrt:
                        yield dataclasses.replace(case, wrt=wrt)


def _usable_samples(op):
    samples = (sample for _, sample in all_samples([op]) if not sample.raises)
    return [sample for sample in samples if all(np.size(x) for x in sample.inputs)]


def cases_of(op, sizes, dtypes, every_sample=False):
    """From the operator's first sample and its variants, or else from each of its samples."""
    samples = _usable_samples(op)
    for sample in samples[:1]:
        yield from Subject(op, sample).cases("", sizes, dtypes)
        for changes in VARIANTS.get(op, ()):
            label = ",".join(f"{name}={value}" for name, value in changes.items())
            yield from Subject(op, sample, changes).cases(label.replace(" ", ""), sizes, dtypes)
    for sample in samples[1:] if every_sample else ():
        yield from Subject(op, sample).cases(f"({sample.name})", sizes, dtypes, by_recipe=False)
