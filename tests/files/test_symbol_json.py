import copy
import json
import pickle
import random
from pathlib import Path

import pytest

import ophost
from ophost import FileFormatError, OphostError, UnknownOperatorError, model, nd, sym
from support import classic, square_forward

NET = Path(__file__).parent / "written_by_mxnet" / "net"  # by version 1.9.1
TEXT = NET.with_name("net-symbol.json").read_text()


def newest():
    return json.loads(TEXT)


def middle():
    graph = newest()
    graph["attrs"]["mxnet_version"] = ["int", 905]
    for node in graph["nodes"]:
        node["attr"] = node.pop("attrs", {})
    return graph


def oldest():
    def node(op, name, *inputs, **param):
        edges = [[source, 0] for source in inputs]
        return {"op": op, "param": param, "name": name, "inputs": edges, "backward_source_id": -1}

    nodes = [
        *(node("null", name) for name in ("data", "fc_weight", "fc_bias")),
        node("FullyConnected", "fc", 0, 1, 2, no_bias="0", num_hidden="2L", workspace="512"),
        *(node("null", name) for name in ("bn_gamma", "bn_beta")),
        node("BatchNorm", "bn", 3, 4, 5, eps="0.25", fix_gamma="False"),
    ]
    nodes[3]["attr"] = {"ctx_group": "first", "weight_lr_mult": "1.5", "mood": "calm"}
    return {"nodes": nodes, "arg_nodes": [0, 1, 2, 4, 5], "heads": [[6, 0]]}


def load(graph):
    return sym.load_json(json.dumps(graph))


def graph_of(*nodes):
    entries = [{"op": "null", "name": "x", "inputs": []}]
    for op, attrs in nodes:
        entries.append({"op": op, "name": "n", "attrs": attrs, "inputs": [[0, 0, 0]]})
    return {"nodes": entries, "heads": [[len(nodes), 0, 0]]}


@pytest.mark.parametrize("dialect", [oldest, middle, newest])
def test_each_dialect_gives_mxnets_answer_before_and_after_saving(dialect):
    arguments, states = model.load_params(NET, 3)
    symbol = load(dialect())
    again = sym.load_json(symbol.tojson())
    assert (again.tojson(), again.attr_dict()) == (symbol.tojson(), symbol.attr_dict())
    for each in (symbol, again):
        assert each.list_auxiliary_states() == ["bn_moving_mean", "bn_moving_var"]
        (output,) = each.eval(data=nd.ones((1, 2)), **arguments, **states)
        assert output.asnumpy().tolist() == [[6, 12]]


def test_nodes_are_written_as_mxnet_writes_them():
    ours = json.loads(sym.load_json(TEXT).tojson())
    for key in ("nodes", "arg_nodes", "heads", "attrs"):
        assert ours[key] == newest()[key]


def test_an_old_nodes_attributes_reach_its_weights():
    attributes = load(oldest()).attr_dict()
    assert attributes["fc_weight"]["__lr_mult__"] == "1.5"
    assert (attributes["fc"]["__ctx_group__"], attributes["fc"]["mood"]) == ("first", "calm")


def test_an_old_argmax_over_axis_minus_one_is_over_everything():
    graph = graph_of(("argmax", {"axis": "-1"}))
    assert load(graph).infer_shape(x=(2, 3))[1] == [(1,)]
    assert load(graph | {"attrs": newest()["attrs"]}).infer_shape(x=(2, 3))[1] == [(2,)]


@pytest.mark.parametrize(
    "contents",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        b"\n\n " + json.dumps(newest(), indent="\t", sort_keys=True).encode() + b" \n\n",
        json.dumps(newest(), separators=",:").encode(),
    ],
    ids=["mark", "utf-16", "crlf", "cr", "tabs", "tight"],
)
def test_encoding_and_spacing_change_nothing(tmp_path, contents):
    (tmp_path / "g.json").write_bytes(contents)
    assert sym.load(tmp_path / "g.json").tojson() == sym.load_json(TEXT).tojson()


def test_text_may_start_with_a_byte_order_mark():
    assert sym.load_json("\ufeff" + TEXT).name == "bn"


@pytest.mark.parametrize("name", ['"q" \\ \n\t', "顔é😀", "\x1b\0", "\ud800"], ids=ascii)
def test_any_name_survives_a_file(tmp_path, name):
    sym.var(name, attr={"note": name}).save(tmp_path / "g.json")
    found = sym.load(tmp_path / "g.json")
    assert (found.name, found.attr("note")) == (name, name)


def test_text_is_escaped_as_mxnet_escapes_it():
    assert '"顔"' in sym.var("顔").tojson()
    assert sym.load_json(sym.var("@").tojson().replace("@", "\x01")).name == "\x01"


def test_attributes_are_never_written_or_read_as_parameters(host):
    classic("square", square_forward)
    with ophost.AttrScope(axis="1", lr_mult="2"):
        symbol = sym.sum(sym.Custom(sym.var("x"), op_type="square"), name="total")
    written = [node["attrs"] for node in json.loads(symbol.tojson())["nodes"][1:]]
    assert written == [{"op_type": "square"}, {"__lr_mult__": "2"}]
    found = pickle.loads(pickle.dumps(symbol))
    assert found.attr_dict() == symbol.attr_dict()
    assert found.infer_shape(x=(2, 3))[1] == [(1,)]


def test_every_missing_operator_is_named_at_once():
    graph = graph_of(("Warp", {}), ("Custom", {"op_type": "mine"}), ("\x1b[2J", {}), ("Warp", {}))
    with pytest.raises(UnknownOperatorError, match=r"registered: Warp, mine, \\x1b\[2J\. "):
        load(graph)


def edited(path, value, graph=None):
    place = graph = graph or newest()
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    return json.dumps(graph)


FAULTS = {
    "empty": ("", "not a symbol's JSON"),
    "foreign": ('{"layers": []}', "'nodes' is missing"),
    "deep": ("[" * 100_000, "not a symbol's JSON"),
    "no heads": (edited(["heads"], []), "no heads"),
    "head": (edited(["heads", 0], [99, 0]), "no output of any"),
    "negative edge": (edited(["nodes", 3, "inputs", 0], [-1, 0]), "node 3"),
    "output": (edited(["nodes", 3, "inputs", 0], [0, 1]), "output 1 of 'data'"),
    "cycle": (edited(["nodes", 3, "inputs", 0], [8, 0]), "cycle"),
    "loop": (edited(["nodes", 3, "inputs", 0], [3, 0]), "cycle, through the node 'fc'"),
    "inputs": (edited(["nodes", 3, "inputs"], [[0, 0]]), "missing weight, bias"),
    "number": (edited(["nodes", 3, "attrs", "num_hidden"], 2), "'num_hidden' should be in quotes"),
    "value": (edited(["nodes", 3, "attrs", "num_hidden"], "two"), "num_hidden should be int"),
    "state": (edited(["nodes", 8, "inputs", 3], [3, 0]), "should be a variable"),
    "shape": (edited(["nodes", 0, "attrs"], {"__shape__": "(a,)"}), "__shape__"),
    "dtype": (edited(["nodes", 0, "attrs"], {"__dtype__": "99"}), "dtype"),
    "outputs": (json.dumps(graph_of(*[("split", {"num_outputs": "50000"})] * 99)), "million"),
}


@pytest.mark.parametrize("text, fault", FAULTS.values(), ids=FAULTS)
def test_an_error_names_the_file_and_the_fault(tmp_path, text, fault):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(OphostError, match=fault) as caught:
        sym.load(tmp_path / "bad.json")
    assert "bad.json" in str(caught.value)


def test_every_truncation_is_refused():
    for end in range(len(TEXT.rstrip())):
        with pytest.raises(FileFormatError):
            sym.load_json(TEXT[:end])


def paths_in(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths_in(value[key], (*path, key))


STRANGE = [None, True, -1, 0, 3, 8, 2**70, 0.5, [], [[]], [[3, 0]], {}, {"a": 1}, {"a": "b"}]
STRANGE += ["", "null", "Custom", "relu", "None", "nan", "-1", "(", "9" * 5000, "\ud800"]


@pytest.mark.parametrize("dialect", [oldest, middle, newest])
def test_a_damaged_graph_loads_or_is_refused_by_name(tmp_path, dialect):
    rng, path, refused = random.Random(0), tmp_path / "bad.json", 0
    graph = dialect()
    places, whole = list(paths_in(graph)), json.dumps(graph).encode()
    for number in range(800):
        if number % 4:
            path.write_text(edited(rng.choice(places), rng.choice(STRANGE), copy.deepcopy(graph)))
        else:
            at = rng.randrange(len(whole))
            path.write_bytes(whole[:at] + rng.randbytes(rng.randrange(3)) + whole[at + 1 :])
        try:
            text = sym.load(path).tojson()
        except OphostError as error:
            assert str(path) in str(error)
            refused += 1
        else:
            assert sym.load_json(text).tojson() == text
    assert refused > 300


def test_a_long_chain_in_any_order_needs_no_recursion():
    nodes = [{"op": "relu", "name": "r", "inputs": [[n + 1, 0]]} for n in range(5000)]
    graph = {"nodes": [*nodes, {"op": "null", "name": "x", "inputs": []}], "heads": [[0, 0]]}
    assert len(sym.load_json(load(graph).tojson()).get_internals()) == 5001
