"""A network as the peers read it, from the graph and shapes that ophost's worker saves."""

import ast
import json
import math
import zlib

import numpy as np


def write(folder, row, symbol):
    shapes, _, states = symbol.infer_shape(data=row.params["shape"])
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    described = json.loads(symbol.tojson())["nodes"], dict(zip(names, shapes + states))  # noqa: B905
    (folder / f"{row.label}.json").write_text(json.dumps(described))


def read(folder, row):
    """The layers as (operator, name, inputs' names, parameters), and an array for each variable."""
    nodes, shapes = json.loads((folder / f"{row.label}.json").read_text())
    layers = [
        (
            node["op"],
            node["name"],
            [nodes[source]["name"] for source, *_ in node["inputs"]],
            {key: _value(text) for key, text in node.get("attrs", {}).items()},
        )
        for node in nodes
        if node["op"] != "null"
    ]
    return layers, {name: _filled(name, shape) for name, shape in shapes.items()}


def _value(text):
    return text if text.islower() and text.isalpha() else ast.literal_eval(text)


def _filled(name, shape):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if name.endswith(("gamma", "var")):
        return rng.uniform(0.8, 1.2, shape).astype("float32")
    spread = 1 if name == "data" else math.sqrt(2 / math.prod(shape[1:])) if shape[1:] else 0.1
    return rng.normal(0, spread, shape).astype("float32")


#: The gradient that is compared: the last layer's, which the fewest ReLUs' roundings reach.
COMPARED = "stage4b_conv2_weight"
