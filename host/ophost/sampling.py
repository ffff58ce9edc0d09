"""The functions of `random` in `nd`, `sym` and the bridges. Each chooses among operators."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ophost.errors import ParameterError
from ophost.operator_table import MULTINOMIAL, NUMBERS, SAMPLERS, SHUFFLE

#: Draws, given a key of `SAMPLERS`, its parameters, shape, dtype, ctx, out and further keywords.
Drawer = Callable[[str, tuple[Any, ...], Any, Any, Any, Any, dict[str, Any]], Any]


def _is_array(value: Any) -> bool:
    return not isinstance(value, (*NUMBERS, str, type(None))) and getattr(value, "ndim", 1) != 0


def _given(**keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not None}


def drawer(module: ModuleType) -> Drawer:
    """Arrays as parameters go to one operator, and numbers to another."""

    def draw(
        kind: str, values: Any, shape: Any, dtype: Any, ctx: Any, out: Any, more: dict[str, Any]
    ) -> Any:
        row, keywords = SAMPLERS[kind], _given(shape=shape, dtype=dtype, out=out) | more
        arrays = [value for value in values if _is_array(value)]
        if row.from_arrays and len(arrays) == len(values):
            if out is not None:
                keywords.setdefault("dtype", getattr(out, "dtype", None))
            return getattr(module, row.from_arrays)(*values, **keywords)
        if any(getattr(array, "size", None) != 1 for array in arrays):
            allowed = "all numbers or all arrays" if row.from_arrays else "numbers"
            raise ParameterError(f"{kind}: {' and '.join(row.parameters)} should be {allowed}")
        named = dict(zip(row.parameters, values, strict=True))
        return getattr(module, row.from_numbers)(**named, **_given(ctx=ctx), **keywords)

    return draw


def offer_samplers(module: ModuleType, draw: Drawer | None = None) -> None:
    """Put MXNet's samplers in `module.random`. They call the module's operators."""
    run = draw or drawer(module)

    # fmt: off
    def uniform(low: Any = 0, high: Any = 1, shape: Any = None, dtype: Any = None,
                ctx: Any = None, out: Any = None, **kwargs: Any) -> Any:
        """Numbers spread evenly from `low` up to `high`, which is left out."""
        return run("uniform", (low, high), shape, dtype, ctx, out, kwargs)

    def normal(loc: Any = 0, scale: Any = 1, shape: Any = None, dtype: Any = None,
               ctx: Any = None, out: Any = None, **kwargs: Any) -> Any:
        """Normal numbers of mean `loc` and standard deviation `scale`."""
        return run("normal", (loc, scale), shape, dtype, ctx, out, kwargs)

    def randn(*shape: Any, loc: Any = 0, scale: Any = 1, dtype: Any = None,
              ctx: Any = None, out: Any = None, **kwargs: Any) -> Any:
        """`normal`, with the extents of the shape as arguments."""
        return run("normal", (loc, scale), shape or None, dtype, ctx, out, kwargs)

    def gamma(alpha: Any = 1, beta: Any = 1, shape: Any = None, dtype: Any = None,
              ctx: Any = None, out: Any = None, **kwargs: Any) -> Any:
        """Gamma numbers of shape `alpha` and scale `beta`."""
        return run("gamma", (alpha, beta), shape, dtype, ctx, out, kwargs)

    def exponential(scale: Any = 1, shape: Any = None, dtype: Any = None,
                    ctx: Any = None, out: Any = None, **kwargs: Any) -> Any:
        """Exponential numbers of mean `scale`."""
        if not _is_array(scale) and not (isinstance(scale, NUMBERS) and scale > 0):
            raise ParameterError(f"exponential: scale should be above 0, but is {scale!r}")
        return run("exponential", (1.0 / scale,), shape, dtype, ctx, out, kwargs)

    def poisson(lam: Any = 1, shape: Any = None, dtype: Any = None,
                ctx: Any = None, out: Any = None, **kwargs: Any) -> Any:
        """Poisson counts of mean `lam`."""
        return run("poisson", (lam,), shape, dtype, ctx, out, kwargs)

    def negative_binomial(k: Any = 1, p: Any = 1, shape: Any = None, dtype: Any = None,
                          ctx: Any = None, out: Any = None, **kwargs: Any) -> Any:
        """Counts of the failures before `k` successes, each of which has the probability `p`."""
        return run("negative_binomial", (k, p), shape, dtype, ctx, out, kwargs)

    def generalized_negative_binomial(mu: Any = 1, alpha: Any = 1, shape: Any = None,
                                      dtype: Any = None, ctx: Any = None, out: Any = None,
                                      **kwargs: Any) -> Any:
        """Negative binomial counts of mean `mu` and variance `mu + alpha * mu**2`."""
        return run("generalized_negative_binomial", (mu, alpha), shape, dtype, ctx, out, kwargs)

    def randint(low: Any, high: Any, shape: Any = None, dtype: Any = None,
                ctx: Any = None, out: Any = None, **kwargs: Any) -> Any:
        """Integers spread evenly from `low` up to `high`, which is left out."""
        return run("randint", (low, high), shape, dtype, ctx, out, kwargs)

    def multinomial(data: Any, shape: Any = None, get_prob: Any = False, out: Any = None,
                    dtype: Any = "int32", **kwargs: Any) -> Any:
        """Positions in each row of probabilities, and with `get_prob` their log-probabilities."""
        keywords = _given(shape=shape, get_prob=get_prob, out=out, dtype=dtype)
        return getattr(module, MULTINOMIAL)(data, **keywords, **kwargs)
    # fmt: on

    def shuffle(data: Any, **kwargs: Any) -> Any:
        """The array with its first axis in a random order."""
        return getattr(module, SHUFFLE)(data, **kwargs)

    functions: list[Any] = [uniform, normal, randn, gamma, exponential, poisson, negative_binomial]
    functions += generalized_negative_binomial, randint, multinomial, shuffle
    for function in functions:
        function.__module__, function.__qualname__ = module.random.__name__, function.__name__
        vars(module.random)[function.__name__] = function
