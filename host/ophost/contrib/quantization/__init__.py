"""Turn a float32 model into one that computes on 8-bit levels."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from logging import Logger
from typing import Any

from ophost.array.creation import array
from ophost.array.ndarray import NDArray
from ophost.contrib.quantization import calibration, forms
from ophost.contrib.quantization.rewriting import Rewriter
from ophost.errors import InputError, ParameterError, suggest
from ophost.graph.symbol import Symbol
from ophost.runtime.context import Context, as_context

__all__ = ["quantize_model"]

Weights = dict[str, NDArray]


def quantize_model(
    sym: Symbol,
    arg_params: Mapping[str, Any],
    aux_params: Mapping[str, Any] | None,
    data_names: Sequence[str] = ("data",),
    label_names: Sequence[str] | None = ("softmax_label",),
    ctx: Context | None = None,
    excluded_sym_names: Collection[str] | None = None,
    excluded_op_names: Collection[str] | None = None,
    calib_mode: str = "entropy",
    calib_data: Iterable[Any] | None = None,
    num_calib_examples: int | None = None,
    quantized_dtype: str = "int8",
    quantize_mode: str = "smart",
    quantize_granularity: str = "tensor-wise",
    logger: Logger | None = None,
) -> tuple[Symbol, Weights, Weights]:
    """The quantized symbol, and its arguments and auxiliary states. The given ones are unchanged.

    excluded_sym_names, excluded_op_names: the nodes, and the operators, that stay float.
    calib_mode: how each activation's range is chosen: "naive" from its extremes on `calib_data`,
        "entropy" to lose the least information there, and "none" anew for each batch as it runs.
    calib_data: a DataIter, or any iterable of batches. A batch is a DataBatch, an array, a dict
        by name, or a sequence in the order of `data_names` and then `label_names`.
    num_calib_examples: stop after the batch that reaches this many.
    quantized_dtype: "int8", or "uint8" or "auto" for uint8 where no value can be negative.
    quantize_mode: "full" quantizes every node that can be, "smart" only those that gain.
    quantize_granularity: "channel-wise" gives each filter a range of its own.
    """
    _check_choice("calib_mode", calib_mode or "none", "none", "naive", "entropy")
    _check_choice("quantized_dtype", quantized_dtype, "int8", "uint8", "auto")
    _check_choice("quantize_mode", quantize_mode, "smart", "full")
    _check_choice("quantize_granularity", quantize_granularity, "tensor-wise", "channel-wise")
    if not isinstance(sym, Symbol):
        raise InputError(f"sym should be a Symbol, but is a {type(sym).__name__}")
    if num_calib_examples is not None and num_calib_examples < 1:
        raise ParameterError(f"num_calib_examples should be positive, but is {num_calib_examples}")
    nodes = _names("excluded_sym_names", excluded_sym_names)
    operators = _names("excluded_op_names", excluded_op_names)
    inputs = _names("data_names", data_names), _names("label_names", label_names)
    known = {node.name for node in sym._graph.nodes}
    for name in sorted(set(nodes) - known):
        warnings.warn(f"there is no node {name!r} to exclude.{suggest(name, known)}", stacklevel=2)

    given = {**arg_params, **(aux_params or {})}
    arrays = {name: x if isinstance(x, NDArray) else array(x) for name, x in given.items()}
    weights = {n: x for n, x in arrays.items() if n in sym._graph.variables and n not in inputs[0]}
    with sym._host() as host:
        chooser = forms.Chooser(host, set(nodes), set(operators))
        folded, weights = forms.folded(sym, weights, chooser)
        modes = quantize_mode == "smart", quantize_granularity == "channel-wise"
        rewriter = Rewriter(folded, weights, chooser, quantized_dtype, *modes)
        ranges: calibration.Ranges = {}
        if calib_mode in ("naive", "entropy"):
            if calib_data is None:
                raise ParameterError(f"calib_mode={calib_mode!r} needs calib_data")
            batches = calibration.batches(calib_data, *inputs, num_calib_examples)
            wanted = rewriter.activations(is_entropy=calib_mode == "entropy")
            ranges = calibration.calibrated(wanted, weights, batches, as_context(ctx))
        quantized, weights = rewriter.quantized(ranges)
    if logger is not None:
        logger.info(
            "Quantized %d nodes, and calibrated %d ranges", len(rewriter.forms), len(ranges)
        )
    graph = quantized._graph
    arguments, states = (
        {name: weights[name] for name in names if name in weights}
        for names in (graph.arguments, graph.states)
    )
    return quantized, arguments, states


def _check_choice(parameter: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise ParameterError(f"{parameter} should be {' or '.join(choices)}, but is {value!r}")


def _names(parameter: str, names: Any) -> list[str]:
    if names is None:
        return []
    is_group = isinstance(names, Collection) and not isinstance(names, str)
    if not is_group or not all(isinstance(name, str) for name in names):
        raise ParameterError(f"{parameter} should be a list of names, but is {names!r}")
    return list(names)
