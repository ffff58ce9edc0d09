"""The commands that take a checkpoint."""

import importlib
import runpy
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ophost import model, sym, viz
from ophost.array import files
from ophost.array.atomic import atomic_write
from ophost.array.creation import array
from ophost.array.ndarray import NDArray
from ophost.cli.output import say
from ophost.compat import alias_mxnet
from ophost.contract.params import Field
from ophost.errors import DataError, InputError, OphostError, UnknownOperatorError
from ophost.graph import binding, inference, passes, symbol_json
from ophost.graph.symbol import Symbol
from ophost.profiler import Profiler
from ophost.runtime.context import CPU
from ophost.runtime.dtypes import FLOAT32

SymbolFile = Annotated[Path, typer.Argument(help="The graph: MODEL-symbol.json.")]
Operators = Annotated[
    list[str] | None,
    typer.Option("--operators", help="A .py file or a module that registers custom operators."),
]


def load_operators(sources: list[str] | None) -> None:
    for source in sources or ():
        alias_mxnet(gpu="cpu")  # such code was mostly written for MXNet
        # As Python itself does for a script or for `-m`, so that it finds the modules beside it.
        is_file = source.endswith(".py")
        sys.path.insert(0, str(Path(source).resolve().parent if is_file else Path.cwd()))
        (runpy.run_path if is_file else importlib.import_module)(source)


def named_options(options: list[str] | None, form: str) -> dict[str, str]:
    pairs = [option.partition("=") for option in options or ()]
    if not all(name and value for name, _, value in pairs):
        raise InputError(f"expected {form}, but got {' '.join(options or ())}")
    by_name = {name: value for name, _, value in pairs}
    if len(by_name) < len(pairs):
        raise InputError(f"a name is given twice in {' '.join(options or ())}")
    return by_name


def inspect(
    symbol_file: SymbolFile,
    shape: Annotated[
        list[str] | None, typer.Option(help="An input's shape: data=1,3,224,224.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw it in this .svg, .png, .pdf or .dot file.")
    ] = None,
    optimized: Annotated[
        bool,
        typer.Option("--optimized", help="Show it as it runs for inference, after the passes."),
    ] = False,
    operators: Operators = None,
) -> None:
    """List a graph's layers, shapes and parameter counts, or every operator that it lacks."""
    load_operators(operators)
    try:
        symbol = sym.load(symbol_file)
    except UnknownOperatorError:
        nodes = symbol_json.parse(symbol_file.read_bytes(), str(symbol_file)).nodes
        missing = symbol_json.find_operators(nodes)[1]
        counts = Counter(node.op_name for node in nodes if node.op != "null").most_common()
        rows = [[op, str(count), "MISSING" if op in missing else ""] for op, count in counts]
        viz.print_table([["Operator", "Nodes", ""], *rows])
        raise
    texts = named_options(shape, "--shape NAME=1,3,224,224")
    shapes = {
        n: Field(n, tuple[int, ...], None).parse(t.replace("x", ",")) for n, t in texts.items()
    }
    if optimized:
        symbol, shapes = _after_passes(symbol, shapes)
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    viz.print_summary(symbol, shapes, width)
    if plot:
        _draw(viz.plot_network(symbol, symbol_file.stem, shape=shapes), plot)


def _after_passes(symbol: Symbol, given: dict[str, Any]) -> tuple[Symbol, dict[str, Any]]:
    """The graph that runs, and the shapes that are known of its variables."""
    graph = symbol._graph
    found = inference.infer_shapes(graph, symbol._given_shapes((), given), partial=True)
    types = inference.infer_dtypes(graph, {}, FLOAT32)
    slots = graph.variable_slots.items()
    shapes = {name: found[slot] for name, slot in slots if inference.is_complete(found[slot])}
    dtypes = {name: types[slot] for name, slot in slots}
    result = passes.optimized(symbol, symbol._host(), CPU, False, dtypes, shapes)
    return result, {name: shapes[name] for name in result.list_inputs() if name in shapes}


def _draw(diagram: Any, path: Path) -> None:
    kind = path.suffix[1:].lower()
    try:
        picture = diagram.source.encode() if kind in ("dot", "gv") else diagram.pipe(format=kind)
    except (RuntimeError, ValueError, subprocess.SubprocessError) as error:
        # Graphviz is not installed, or has no such format.
        raise OphostError(f"cannot draw {path}: {error}") from None
    with atomic_write(path) as file:
        file.write(picture)


def _read_input(path: str, dtype: Any) -> NDArray:
    found = files.load(path)
    if len(found) != 1:
        raise InputError(f"{path} should hold one array, but holds {len(found)}")
    values = (found.popitem()[1] if isinstance(found, dict) else found[0])._data
    # Without a dtype, `array` makes float32 and refuses integers that this would change.
    converted = array(values, dtype=None if dtype is np.float32 else dtype)
    if converted._data.dtype.kind != "f" and not np.array_equal(converted._data, values):
        raise DataError(f"the graph takes {converted._data.dtype}, which cannot hold all of {path}")
    return converted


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
    profile: Annotated[
        bool, typer.Option("--profile", help="Print the time of each operator in a second run.")
    ] = False,
    trace: Annotated[
        Path | None, typer.Option(help="Profile, and save a Chrome trace here: trace.json.")
    ] = None,
) -> None:
    """Run a checkpoint on arrays from .npy files."""
    load_operators(operators)
    symbol = sym.load(symbol_file)
    arguments, states = model.read_weights(params_file, symbol.list_auxiliary_states())
    paths = named_options(input, "--input NAME=FILE.npy")
    binding.check_names(paths, symbol.list_arguments(), "argument")
    weights = {name: x.dtype for name, x in arguments.items() if name in symbol._graph.variables}
    types = symbol.infer_type_partial(**weights)[0]
    dtypes = dict(zip(symbol.list_arguments(), types, strict=True))
    arguments |= {name: _read_input(path, dtypes[name]) for name, path in paths.items()}
    executor = symbol.bind(CPU, arguments, aux_states=states)
    results = executor.forward()

    named: dict[str, NDArray] = {}
    for number, (name, result) in enumerate(zip(symbol.list_outputs(), results, strict=True)):
        while name in named:  # names may repeat
            name += f"_{number}"
        named[name] = result
    rows = [[name, str(y.shape), y.dtype.__name__] for name, y in named.items()]
    viz.print_table([["Output", "Shape", "Type"], *rows])
    if output:
        files.save(output, named)
    if profile or trace:
        with Profiler(filename=trace) as profiler:
            executor.forward()  # the first run has compiled the kernels and packed the weights
        say(f"\n{profiler.dumps().rstrip()}")
