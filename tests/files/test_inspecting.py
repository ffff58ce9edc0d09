import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from ophost import OphostError, nd, sym, viz
from ophost.cli import app

GRAPH = Path(__file__).parent / "written_by_mxnet" / "net-symbol.json"
WEIGHTS = GRAPH.with_name("net-0003.params")
NAMES = {  # and how a table shows each
    "[red]a[/b] :smile:": "[red]a[/b] :smile:",
    '"]; a -> b [x="': '"]; a -> b [x="',
    "<<b>&amp;</b>>": "<<b>&amp;</b>>",
    '\\N\\"\\': '\\N\\"\\',
    "\x1b[2J\r\n\0\u202e\ud800": r"\x1b[2J\r\n\x00\u202e\ud800",
}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ophost(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def rows(text):
    return [re.split(r"  +", line) for line in text.splitlines()]


def test_inspect_lists_layers_shapes_and_parameters():
    assert rows(ophost("inspect", GRAPH, "--shape", "data=5x300").output)[1:] == [
        ["data", "input", "5x300", "0"],
        ["fc", "FullyConnected", "5x2", "602", "data"],
        ["bn", "BatchNorm", "5x2", "8", "fc"],
        ["Total params: 610"],
    ]
    assert "and more of unknown shape" in ophost("inspect", GRAPH).output


@pytest.mark.parametrize("options", [[], ["--shape", "data=1,3,8,8"]])
def test_inspect_shows_the_graph_after_the_passes(options):
    layer = sym.Convolution(sym.var("data"), kernel=(3, 3), num_filter=4, name="c")
    sym.relu(sym.BatchNorm(layer)).save("g.json")
    found = rows(ophost("inspect", "g.json", "--optimized", *options).output)[2:-1]
    expected = ["_channels_last", "_channel_terms", "_fused_convolution", "_channels_first"]
    assert [row[1] for row in found] == expected
    assert found[-1][2] == ("1x4x6x6" if options else "?")


def test_a_shared_weight_of_any_name_counts_once(capsys):
    y, weight = sym.var("x"), sym.var("w")
    for _ in range(2):
        y = sym.FullyConnected(y, weight, num_hidden=3, no_bias=True)
    viz.print_summary(y, {"x": (1, 3)})
    assert capsys.readouterr().out.endswith("Total params: 9\n")


def test_a_short_line_loses_only_the_names_of_inputs(capsys):
    y = sym.FullyConnected(sym.var("x" * 50), num_hidden=1000, name="fc")
    viz.print_summary(y, {"x" * 50: (1, 9)}, line_length=40)
    shown = rows(capsys.readouterr().out)[2]
    assert shown == ["fc", "FullyConnected", "1x1000", "10,000", "xxx..."]


@pytest.mark.parametrize(
    "encoding, row", [("utf-8", "顔é    input"), ("ascii", r"\u9854\xe9  input")]
)
def test_a_table_lines_up_in_any_encoding(encoding, row):
    sym.var("顔é").save("g.json")
    assert row in CliRunner(charset=encoding).invoke(app, ["inspect", "g.json"]).output


def test_inspect_counts_every_missing_operator():
    Path("g.json").write_text(re.sub("FullyConnected|BatchNorm", r"My\g<0>", GRAPH.read_text()))
    result = ophost("inspect", "g.json")
    assert isinstance(result.exception, OphostError)
    expected = [["MyFullyConnected", "1", "MISSING"], ["MyBatchNorm", "1", "MISSING"]]
    assert rows(result.output)[1:] == expected


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_a_name_stays_text_in_a_table(capsys, name):
    symbol = sym.relu(sym.var(name), name=name)
    symbol.save("g.json")
    viz.print_summary(symbol)
    for text in (capsys.readouterr().out, ophost("inspect", "g.json").output):
        assert rows(text)[2] == [NAMES[name], "relu", "?", "0", NAMES[name]]


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_a_name_stays_text_in_a_diagram(name):
    source = viz.plot_network(sym.relu(sym.var(name), name=name), title=name).source
    escaped = re.sub(r'["\\]', r"\\\g<0>", NAMES[name]).replace("&", "&amp;")
    assert source.startswith(f'digraph "{escaped}" {{\n')
    assert f'\t0 [label="{escaped}\\ninput"' in source
    assert f'\t1 [label="{escaped}\\nrelu"' in source


def test_a_diagram_has_shapes_and_keeps_nodes_of_one_name_apart():
    y = sym.FullyConnected(sym.relu(sym.var("x"), name="same"), num_hidden=7, name="same")
    y.save("g.json")
    assert ophost("inspect", "g.json", "--shape", "x=2,3", "--plot", "g.dot").exit_code == 0
    source = Path("g.dot").read_text()
    assert re.findall(r'(\d) -> (\d) \[label=" 2x3"', source) == [("0", "1"), ("1", "2")]
    assert "num_hidden=7" in source
    assert "same_weight" not in source
    assert "same_weight" in viz.plot_network(y, hide_weights=False).source


@pytest.mark.parametrize("name", ["g.svg", "g.docx", "g"])
def test_a_picture_that_cannot_be_drawn_is_an_error(monkeypatch, name):
    monkeypatch.setenv("PATH", "")
    error = ophost("inspect", GRAPH, "--plot", name).exception
    assert isinstance(error, OphostError)
    assert f"cannot draw {name}" in str(error)


@pytest.mark.parametrize("output", ["y.npz", "y.npy", "y.params"])
def test_run_saves_the_outputs(output):
    np.save("x.npy", np.ones((1, 2)))
    result = ophost("run", GRAPH, WEIGHTS, "--input", "data=x.npy", "--output", output)
    assert rows(result.output)[1] == ["bn_output", "(1, 2)", "float32"]
    found = nd.load(output)
    assert found[0 if output == "y.npy" else "bn_output"].asnumpy().tolist() == [[6, 12]]


def test_run_profiles_and_saves_a_trace():
    sym.negative(sym.var("x"), name="flip").save("g.json")
    nd.save("none.params", {})
    np.save("x.npy", [2])
    words = "run", "g.json", "none.params", "--input", "x=x.npy"
    assert re.search(r"\nnegative +1 .* forward", ophost(*words, "--profile").output)
    ophost(*words, "--trace", "t.json")
    assert '"node": "flip"' in Path("t.json").read_text()


def test_run_keeps_outputs_of_one_name_apart():
    x = sym.var("x")
    sym.Group([sym.relu(x, name="y"), sym.negative(x, name="y")]).save("g.json")
    nd.save("none.params", {})
    np.save("x.npy", [2])
    ophost("run", "g.json", "none.params", "--input", "x=x.npy", "--output", "y.npz")
    assert {n: int(y) for n, y in nd.load("y.npz").items()} == {"y_output": 2, "y_output_1": -2}


@pytest.mark.parametrize(
    "changes, inputs, fault",
    [
        ({"arg:fc_bias": None}, ["data=x.npy"], "no array was given for fc_bias"),
        ({"arg:fc_bias": np.ones(3, "f4")}, ["data=x.npy"], r"bias should be \(2,\)"),
        ({}, ["date=x.npy"], "Did you mean 'data'"),
        ({}, ["x.npy"], "expected --input NAME=FILE"),
        ({}, ["data=x.npy", "data=x.npy"], "given twice"),
        ({}, ["data=w.params"], "should hold one array"),
        ({}, ["data=text.npy"], r"text\.npy"),
    ],
)
def test_run_refuses_what_does_not_fit(changes, inputs, fault):
    nd.save("w.params", {n: x for n, x in (nd.load(WEIGHTS) | changes).items() if x is not None})
    np.save("x.npy", np.ones((1, 2)))
    Path("text.npy").write_text("1, 1")
    error = ophost("run", GRAPH, "w.params", *(f"--input={each}" for each in inputs)).exception
    assert isinstance(error, OphostError)
    assert re.search(fault, str(error))


def test_run_does_not_round_an_input():
    sym.var("x", dtype="uint8").save("g.json")
    nd.save("none.params", {})
    np.save("x.npy", [0.5])
    error = ophost("run", "g.json", "none.params", "--input", "x=x.npy").exception
    assert "the graph takes uint8" in str(error)


def test_operators_come_from_a_file_that_imports_mxnet_and_its_own_neighbours():
    Path("code").mkdir()
    Path("code/layers.py").write_text("import neighbour")
    Path("code/neighbour.py").write_text(
        "import mxnet as mx\n"
        "mx.operator.register('mine')(type('Mine', (mx.operator.CustomOpProp,), {}))"
    )
    graph = json.loads(sym.relu(sym.var("x")).tojson())
    graph["nodes"][1] |= {"op": "Custom", "attrs": {"op_type": "mine"}}
    Path("g.json").write_text(json.dumps(graph))
    command = [sys.executable, "-m", "ophost", "inspect", "g.json", "--operators=code/layers.py"]
    assert rows(subprocess.check_output(command, text=True))[2][1] == "mine"
