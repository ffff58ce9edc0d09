"""The commands that take a checkpoint."""

import importlib
import runpy
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ophost import model, sym, viz
from ophost.array import files
from ophost.array.atomic import atomic_write
from ophost.array.creation import array
from ophost.compat import alias_mxnet
from ophost.contract.params import Field
from ophost.errors import FileFormatError, InputError, OphostError, UnknownOperatorError
from ophost.graph import binding, symbol_json
from ophost.runtime.context import CPU

SymbolFile = Annotated[Path, typer.Argument(help="The graph: MODEL-symbol.json.")]
Operators = Annotated[
    list[str] | None,
    typer.Option("--operators", help="A .py file or a module that registers custom operators."),
]


def _load_operators(sources: list[str] | None) -> None:
    for source in sources or ():
        alias_mxnet(gpu="cpu")  # such code was mostly written for MXNet
        (runpy.run_path if source.endswith(".py") else importlib.import_module)(source)


def _pairs(options: list[str] | None, form: str) -> dict[str, str]:
    pairs = [option.partition("=") for option in options or ()]
    if not all(name and value for name, _, value in pairs):
        raise InputError(f"expected {form}, but got {' '.join(options or ())}")
    return {name: value for name, _, value in pairs}


def _show(headings: list[str], rows: list[list[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))  # as Text, so that no name is read as markup
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)


def inspect(
    symbol_file: SymbolFile,
    shape: Annotated[
        list[str] | None, typer.Option(help="An input's shape: data=1,3,224,224.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw it in this .svg, .png, .pdf or .dot file.")
    ] = None,
    operators: Operators = None,
) -> None:
    """List a graph's layers, shapes and parameter counts, or every operator that it lacks."""
    _load_operators(operators)
    try:
        symbol = sym.load(symbol_file)
    except UnknownOperatorError:
        nodes = symbol_json.parse(symbol_file.read_bytes(), str(symbol_file)).nodes
        missing = symbol_json.find_operators(nodes)[1]
        counts = Counter(node.op_name for node in nodes if node.op != "null").most_common()
        rows = [[ascii(op)[1:-1], str(n), "MISSING" if op in missing else ""] for op, n in counts]
        _show(["Operator", "Nodes", ""], rows)
        raise
    texts = _pairs(shape, "--shape NAME=1,3,224,224")
    shapes = {
        n: Field(n, tuple[int, ...], None).parse(t.replace("x", ",")) for n, t in texts.items()
    }
    layers = list(viz.layers(symbol, shapes))
    _show(viz.HEADINGS, [layer.cells() for layer in layers])
    print(viz.total_text(layers))
    if plot:
        _draw(viz.plot_network(symbol, symbol_file.stem, shape=shapes), plot)


def _draw(diagram: Any, path: Path) -> None:
    kind = path.suffix[1:].lower()
    try:
        picture = diagram.source.encode() if kind in ("dot", "gv") else diagram.pipe(format=kind)
    except (RuntimeError, ValueError) as error:  # Graphviz is not installed, or has no such format
        raise OphostError(f"cannot draw {path}: {error}") from None
    with atomic_write(path) as file:
        file.write(picture)


def _read_input(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise FileFormatError(f"{path} is not a .npy file of numbers: {error}") from None


def run(
    symbol_file: SymbolFile,
    params_file: Annotated[
        Path, typer.Argument(help="The weights: .params, .npz or .safetensors.")
    ],
    input: Annotated[list[str], typer.Option(help="An input and its file: data=x.npy.")],
    output: Annotated[
        Path | None, typer.Option(help="Save the outputs, by name, here: out.npz.")
    ] = None,
    operators: Operators = None,
) -> None:
    """Run a checkpoint on arrays from .npy files."""
    _load_operators(operators)
    symbol = sym.load(symbol_file)
    arguments, states = model.read_weights(params_file, symbol.list_auxiliary_states())
    paths = _pairs(input, "--input NAME=FILE.npy")
    binding.check_names(paths, symbol.list_arguments(), "argument")
    weights = {name: x.dtype for name, x in arguments.items() if name in symbol._graph.variables}
    dtypes = dict(
        zip(symbol.list_arguments(), symbol.infer_type_partial(**weights)[0], strict=True)
    )
    for name, path in paths.items():
        arguments[name] = array(
            _read_input(path), dtype=None if dtypes[name] is np.float32 else dtypes[name]
        )
    results = symbol.bind(CPU, arguments, aux_states=states).forward()

    named: dict[str, Any] = {}
    for number, (name, result) in enumerate(zip(symbol.list_outputs(), results, strict=True)):
        named[f"{name}_{number}" if name in named else name] = result  # names may repeat
    _show(
        ["Output", "Shape", "Type"],
        [[ascii(n)[1:-1], str(y.shape), y.dtype.__name__] for n, y in named.items()],
    )
    if output:
        files.save(output, named)
