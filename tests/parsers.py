"""The three parsers as fuzz targets. Each takes any bytes, and returns unless it finds a fault."""

import copy
import json
import math
import random
import struct
import warnings
from pathlib import Path

import ophost
from attempts import HOST, SAMPLES, refusal_allowed
from ophost import nd, sym

WRITTEN = Path(__file__).parent / "files" / "written_by_mxnet"
EDGES = [0, 1, -1, 2, 3, 33, 255, 2**31 - 1, 2**31, -(2**31), 2**32, 2**62, 2**63 - 1, -(2**63)]
TEXTS = [
    *map(str, EDGES),
    *(f"({n}, {n})" for n in EDGES),
    *("", "None", "()", "(1,)", "[2, 3, 4]", "(None, -1)", "((1, 2), 3)", "True", "8L", "1e400"),
    *("nan", "-inf", "0.5", "²", "\ud800", "\0", "float16", "int8", "O", "(2,)f4", "csr", "NHWC"),
    "9" * 5000,
]
MOST_BOUND = 100_000  # elements of an array, beyond which binding is only slow
NAMES = sorted(SAMPLES)


def read_params(data):
    with refusal_allowed():
        loaded = nd.load_frombuffer(data)
        for array in loaded.values() if isinstance(loaded, dict) else loaded:
            if array.stype != "default":
                array.check_format()
            if array.size <= MOST_BOUND:
                array.asnumpy()


def read_symbol(data):
    with HOST, refusal_allowed(), warnings.catch_warnings(action="ignore", category=UserWarning):
        symbol = sym.load_json(data)
        written = symbol.tojson()
        with refusal_allowed():
            symbol.infer_type_partial()
        shapes = symbol.get_internals().infer_shape_partial()[1]
        symbol.infer_shape()
        if all(math.prod(filter(None, shape or ())) <= MOST_BOUND for shape in shapes):
            for grad_req in ("null", "write"):
                with refusal_allowed():
                    executor = symbol.simple_bind(ophost.cpu(), grad_req=grad_req)
                    executor.get_optimized_symbol(is_train=grad_req == "write").tojson()
        try:
            again = sym.load_json(written).tojson()
        except ophost.OphostError as error:
            raise AssertionError("a symbol cannot be read back") from error
        assert again == written


def read_parameter(data):
    """Two bytes choose the operator, and one its parameter. The rest is the text."""
    name = NAMES[int.from_bytes(data[:2]) % len(NAMES)]
    fields = list(HOST.describe(name).parameters)
    if fields:
        inputs, params = SAMPLES[name][0]
        text = data[3:].decode(errors="surrogateescape")
        with HOST, refusal_allowed():
            changed = {fields[int.from_bytes(data[2:3]) % len(fields)]: text}
            symbol = _symbol(name, inputs, params | changed)
            symbol.tojson(), symbol.infer_shape_partial(), symbol.infer_type_partial()


def _symbol(name, inputs, params):
    variables = [sym.var(f"x{i}", shape=x.shape, dtype=x.dtype) for i, x in enumerate(inputs)]
    return sym.Custom(*variables, op_type=name, name="node", **params)


def params_seeds():
    start, end = struct.pack("<3Q", 0x112, 0, 1), struct.pack("<3i2fQ", 1, 0, 0, 1, 2, 0)
    oldest, first = struct.pack("<2I", 1, 2), struct.pack("<Iiq", 0xF993FAC8, 1, 2)
    files = [path.read_bytes() for path in sorted(WRITTEN.glob("*.params"))]
    return [*files, start + oldest + end, start + first + end]


def symbol_seeds():
    with HOST:
        x = sym.var("data", shape=(1, 4, 6, 6))
        y = sym.BatchNorm(sym.Convolution(x, kernel=(3, 3), pad=(1, 1), num_filter=4))
        y = sym.Pooling(sym.relu(y + x), kernel=(2, 2), stride=(2, 2))
        network = sym.SoftmaxOutput(sym.FullyConnected(sym.tanh(y * 2 + 1), num_hidden=3))
        symbols = [network] * 20 + [_symbol(name, *SAMPLES[name][0]) for name in NAMES]
    return [(WRITTEN / "net-symbol.json").read_bytes(), *(s.tojson().encode() for s in symbols)]


def parameter_seeds():
    rng = random.Random(0)
    texts = [text.encode(errors="surrogatepass") for text in TEXTS]
    return [rng.randbytes(3) + text for text in texts for _ in range(20)]


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, width = rng.randrange(len(data) + 1), rng.choice([1, 4, 8])
        number = (rng.choice(EDGES) % 256**width).to_bytes(width, "little")
        data[at : at + width] = rng.choice([number, number, number, rng.randbytes(width), b""])
    return bytes(data)


def mutate_json(data, rng):
    """Change the document and not its syntax, so that the mutant gets past `json.loads`."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return mutate_bytes(data, rng)
    places, pending = [], [document]
    while pending:
        if isinstance(parent := pending.pop(), dict | list):
            keys = list(parent) if isinstance(parent, dict) else range(len(parent))
            places += [(parent, key) for key in keys]
            pending += [parent[key] for key in keys]
    if not places:
        return mutate_bytes(data, rng)
    (parent, key), (other, other_key) = rng.choice(places), rng.choice(places)
    value = parent[key]
    if rng.random() < 0.1:
        del parent[key]
    elif rng.random() < 0.15:
        parent[key] = copy.deepcopy(rng.choice([other[other_key], None, [], {}, 1.5, *EDGES]))
    elif isinstance(value, dict):
        known = HOST.describe(op).parameters if (op := str(value.get("op"))) in SAMPLES else ()
        added = rng.choice([*known, *known, "__shape__", "__dtype__", "__storage_type__"])
        value["attrs"] = {**_as_dict(value.get("attrs")), added: rng.choice(TEXTS)}
    elif isinstance(value, list):
        value.append(copy.deepcopy(rng.choice(value or [[0, 0, 0]])))
    else:
        words = {"op": NAMES, "name": ["x0", "x1", "data", "node", ""]}.get(key, TEXTS)
        parent[key] = rng.choice(words) if isinstance(value, str) else rng.randrange(4)
    return json.dumps(document).encode()


def _as_dict(value):
    return value if isinstance(value, dict) else {}


PARSERS = {
    "params": (read_params, params_seeds, mutate_bytes),
    "symbol": (read_symbol, symbol_seeds, mutate_json),
    "parameter": (read_parameter, parameter_seeds, mutate_bytes),
}
