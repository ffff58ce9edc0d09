"""`ophost quantize`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from ophost import model, sym, viz
from ophost.array import files
from ophost.cli.checkpoints import Operators, SymbolFile, load_operators, named_options
from ophost.cli.output import say
from ophost.errors import InputError
from ophost.graph import binding
from ophost.runtime.dtypes import Array


def quantize(
    symbol_file: SymbolFile,
    params_file: Annotated[
        Path, typer.Argument(help="The weights: .params, .npz or .safetensors.")
    ],
    output: Annotated[str, typer.Option(help="Write OUTPUT-symbol.json and OUTPUT-0000.params.")],
    input: Annotated[
        list[str] | None, typer.Option(help="An input and examples to calibrate on: data=x.npy.")
    ] = None,
    calib_mode: Annotated[
        str | None, typer.Option(help="none, naive or entropy. By default entropy, given --input.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="Of activations: int8, uint8 or auto.")] = "int8",
    channel_wise: Annotated[
        bool, typer.Option("--channel-wise", help="A range for each filter.")
    ] = False,
    exclude: Annotated[list[str] | None, typer.Option(help="A node that stays float.")] = None,
    exclude_op: Annotated[
        list[str] | None, typer.Option(help="An operator that stays float.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Examples in a batch.")] = 16,
    examples: Annotated[
        int | None, typer.Option(min=1, help="Calibrate on only the first so many.")
    ] = None,
    operators: Operators = None,
) -> None:
    """Turn a float32 checkpoint into an 8-bit one."""
    from ophost.contrib.quantization import quantize_model  # its progress bar is slow to import

    load_operators(operators)
    symbol = sym.load(symbol_file)
    weights = model.read_weights(params_file, symbol.list_auxiliary_states())
    targets = {Path(f"{output}{end}").resolve() for end in ("-symbol.json", "-0000.params")}
    if targets & {symbol_file.resolve(), params_file.resolve()}:
        raise InputError(f"--output {output} would overwrite the float checkpoint")
    paths = named_options(input, "--input NAME=FILE.npy")
    binding.check_names(paths, symbol.list_arguments(), "argument")
    if calib_mode in ("naive", "entropy") and not paths:
        raise InputError(f"--calib-mode {calib_mode} needs --input NAME=FILE.npy")
    arrays = {name: _examples_in(path)[:examples] for name, path in paths.items()}
    lengths = {len(array) for array in arrays.values()}
    if len(lengths) > 1:
        raise InputError(f"the inputs should hold equally many examples, but hold {lengths}")
    count = max(lengths, default=0)

    def batches() -> Iterator[dict[str, Array]]:
        for first in range(0, count, batch_size):
            yield {name: np.array(x[first : first + batch_size]) for name, x in arrays.items()}

    quantized, arguments, states = quantize_model(
        symbol,
        *weights,
        data_names=list(paths),
        excluded_sym_names=exclude,
        excluded_op_names=exclude_op,
        calib_mode=calib_mode or ("entropy" if paths else "none"),
        calib_data=batches(),
        num_calib_examples=count or None,
        quantized_dtype=dtype,
        quantize_granularity="channel-wise" if channel_wise else "tensor-wise",
    )
    model.save_checkpoint(output, 0, quantized, arguments, states)
    counts = Counter(node.operator.name for node in quantized._graph.operations).most_common()
    viz.print_table([["Operator", "Nodes"], *([name, str(n)] for name, n in counts)])
    say(f"Wrote {output}-symbol.json and {output}-0000.params")


def _examples_in(path: str) -> Array:
    """A .npy file is mapped, so that it may be larger than memory."""
    examples: Array
    if path.endswith(".npy"):
        try:
            examples = np.atleast_1d(np.lib.format.open_memmap(path, "r"))
        except ValueError as error:
            raise InputError(f"cannot read {path}: {error}") from None
    else:
        found = files.load(path)
        if len(found) != 1:
            raise InputError(f"{path} should hold one array, but holds {len(found)}")
        examples = (found.popitem()[1] if isinstance(found, dict) else found[0]).asnumpy()
    return examples
