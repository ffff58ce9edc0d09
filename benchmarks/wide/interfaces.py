"""The rows for everything but single operators: arrays, graphs, files, Module and the bridges."""

import functools
import importlib
from dataclasses import dataclass

import numpy as np

from wide.cases import uniform, whole

MX = ("ophost", "MXNet")
SHAPES = {"tiny": (5, 7), "medium": (151, 199), "large": (901, 1101)}

# Of the matrices x and y, the row numbers `ids`, x as the NumPy array `plain`, and a library `nd`.
_EVERYWHERE = (
    *("x[2]", "x[1:4]", "x[2, 3]", "x[:, 1:4]", "x[::2, ::3]", "x[ids]", "x.reshape((-1,))"),
    *("x[:] = 0", "x[:] = y", "x[2] = 1", "x[2, 3] = 1", "x[:, 1:4] = y[:, 2:5]", "x[ids] = 0"),
    *("x + y", "x * 2", "2 / x", "-x", "x ** 2", "x > y", "x + y[0]", "x * y + 1 - x"),
    *("x += y", "x *= -1", "x.sum()", "x.shape"),
)
_ARRAYS_OF_MX = (
    *("nd.relu(x)", "nd.relu(x, out=y)", "nd.sum(x, axis=1)", "nd.zeros(x.shape)", "x.copy()"),
    *("nd.array(plain)", "x.asnumpy()", "x[:] = plain", "x.copyto(y)", "x.astype('float64')"),
    *("x.T", "x[2, 3].asscalar()"),
)
# MXNet takes no NumPy arrays, so its users convert them.
_ON_PLAIN_ARRAYS = ("nd.relu({})", "nd.softmax({})", "nd.sum({}, axis=1)")


@dataclass(frozen=True)
class Interface:
    key: str
    libraries: tuple
    make: object  # from the library's name and the details, to the function to time
    details: tuple = ()
    size = "interface"
    is_random = False
    work = ""


def _mx(library):
    return importlib.import_module(library.lower())


def _values(shape, seed=0):
    return uniform(shape, seed, 0.5, 1.5).astype(np.float32)


def _statement(library, text, shape):
    """Compiled into a function of its own, so that nothing but the statement is timed."""
    nd, as_array = None, np.array
    if library in MX:
        nd = _mx(library).nd
        as_array = functools.partial(nd.array, dtype="float32")
    elif library == "PyTorch":
        as_array = importlib.import_module("torch").tensor
    ids = as_array(whole(shape[:1], 2, 0, shape[0]).astype(np.int64))
    x, y = as_array(_values(shape)), as_array(_values(shape, 1))
    is_assignment = "= " in text
    body = f"{text}; result = x" if is_assignment else f"result = {text}"
    wait = "; nd.waitall()" if nd else ""
    names = {"nd": nd, "first": x, "y": y, "ids": ids, "plain": _values(shape)}
    exec(f"def run(x=first): {body}{wait}; return result", names)
    return names["run"]


def _on_plain_arrays(library, text, shape):
    converted = text.format("nd.array(plain)") + ".asnumpy()"
    return _statement(library, text.format("plain") if library == "ophost" else converted, shape)


def perceptron(mx, depth=10):
    layer = mx.sym.var("data")
    for index in range(depth):
        layer = mx.sym.FullyConnected(layer, num_hidden=33, name=f"dense{index}")
        layer = mx.sym.Activation(layer, act_type="relu", name=f"relu{index}")
    return mx.sym.SoftmaxOutput(layer, name="softmax")


def convnet(mx, depth=4):
    layer = mx.sym.var("data")
    for index in range(depth):
        layer = mx.sym.Convolution(layer, kernel=(3, 3), num_filter=17, name=f"conv{index}")
        layer = mx.sym.BatchNorm(layer, name=f"norm{index}")
        layer = mx.sym.Activation(layer, act_type="relu", name=f"relu{index}")
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(layer, num_hidden=11), name="softmax")


NETWORKS = {"perceptron": (perceptron, (19, 65)), "convnet": (convnet, (7, 3, 31, 33))}


def weights_of(mx, symbol, shape):
    """The arguments and the auxiliary states."""
    arguments, _, states = symbol.infer_shape(data=shape)
    named = zip(symbol.list_arguments(), arguments, strict=True)
    return (
        {
            name: mx.nd.array(uniform(shape, 0, -0.2, 0.2))
            for name, shape in named
            if name not in ("data", "softmax_label")
        },
        dict(zip(symbol.list_auxiliary_states(), map(mx.nd.ones, states), strict=True)),
    )


def _graph(library, action, network):
    mx, (build, shape) = _mx(library), NETWORKS[network]
    symbol = build(mx)
    text = symbol.tojson()
    symbol.save("symbol.json")

    def bind(symbol):
        executor = symbol.simple_bind(mx.cpu(), data=shape)
        mx.nd.waitall()
        return executor.outputs[0].shape

    # ophost keeps what it works out for a symbol, so the first time needs a new symbol.
    return {
        "build": lambda: len(build(mx).list_arguments()),
        "build and infer_shape": lambda: build(mx).infer_shape(data=shape)[1],
        "infer_shape again": lambda: symbol.infer_shape(data=shape)[1],
        "build and bind": lambda: bind(build(mx)),
        "bind again": lambda: bind(symbol),
        "tojson": lambda: bool(symbol.tojson()),
        "load_json": lambda: len(mx.sym.load_json(text).list_outputs()),
        "save": lambda: symbol.save("symbol.json"),
        "load": lambda: len(mx.sym.load("symbol.json").list_outputs()),
    }[action]


def _params_file(library, action, shape):
    nd = _mx(library).nd
    arrays = {f"arg:weight{index}": nd.array(_values(shape, index)) for index in range(5)}
    nd.save("weights.params", arrays)
    if action == "save":
        return lambda: nd.save("weights.params", arrays)
    return lambda: nd.load("weights.params")["arg:weight4"]


def _module(library, action, network):
    mx, (build, shape) = _mx(library), NETWORKS[network]
    symbol, is_training = build(mx), action != "forward"
    module = mx.mod.Module(symbol)
    module.bind([("data", shape)], [("softmax_label", shape[:1])], for_training=is_training)
    module.set_params(*weights_of(mx, symbol, shape))
    labels = whole(shape[:1], 1, 0, 11)
    batch = mx.io.DataBatch([mx.nd.array(_values(shape))], [mx.nd.array(labels)])
    if is_training:
        module.init_optimizer(optimizer=action.split()[0], optimizer_params={"learning_rate": 1e-3})

    def run():
        module.forward(batch, is_train=is_training)
        if is_training:
            module.backward()
            module.update()
        mx.nd.waitall()
        return module.get_outputs()

    return run


def _from_torch(library, action, shape):
    import torch

    softmax = functools.partial(torch.softmax, dim=-1)
    if library == "ophost":
        softmax = importlib.import_module("ophost_torch").ops.softmax
    x = torch.tensor(_values(shape), requires_grad=action == "train")
    head = torch.tensor(_values(shape, 1))
    if action == "train":
        return lambda: torch.autograd.grad(softmax(x), x, head)
    return lambda: softmax(x)


def _from_jax(library, action, shape):
    import jax

    softmax = jax.nn.softmax
    if library == "ophost":
        softmax = importlib.import_module("ophost_jax").ops.softmax
    x, head = (jax.numpy.array(_values(shape, seed)) for seed in range(2))
    function = {
        "eager": softmax,
        "jit": jax.jit(lambda x: softmax(x)),
        "jit, train": jax.jit(lambda x: jax.vjp(softmax, x)[1](head)[0]),
    }[action]
    return lambda: function(x).block_until_ready()


def _rows(title, libraries, make, actions, subjects):
    return [
        Interface(f"{title}: {action.format('plain')} {name}", libraries, make, (action, subject))
        for action in actions
        for name, subject in subjects.items()
    ]


_BY_NAME = {name: name for name in NETWORKS}
_GRAPH_ACTIONS = ("build", "build and infer_shape", "infer_shape again", "build and bind")
_GRAPH_ACTIONS += ("bind again", "tojson", "load_json", "save", "load")
ROWS = [
    *_rows("arrays", (*MX, "NumPy", "PyTorch"), _statement, _EVERYWHERE, SHAPES),
    *_rows("arrays", MX, _statement, _ARRAYS_OF_MX, SHAPES),
    *_rows("plain arrays", MX, _on_plain_arrays, _ON_PLAIN_ARRAYS, SHAPES),
    *_rows("symbol", MX, _graph, _GRAPH_ACTIONS, _BY_NAME),
    *_rows("params file", MX, _params_file, ("save", "load"), SHAPES),
    *_rows("Module", MX, _module, ("forward", "sgd step", "adam step"), _BY_NAME),
    # Last, so that no other row runs beside these libraries' threads.
    *_rows("PyTorch bridge", ("ophost", "PyTorch"), _from_torch, ("forward", "train"), SHAPES),
    *_rows("JAX bridge", ("ophost", "JAX"), _from_jax, ("eager", "jit", "jit, train"), SHAPES),
]
