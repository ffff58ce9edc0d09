"""`ophost check` passes right operators, and names each planted fault with its cause."""

import re
from pathlib import Path

import pytest

import ophost

ARRAY_OP = """
import numpy as np
import ophost

class Right(ophost.ArrayOp):
    def forward(self, data): return data * data
    def backward(self, grad, data): return 2 * grad * data

kept = {}

@ophost.register("planted")
class Planted(Right):
"""
CLASSIC = """
import mxnet as mx
import numpy as np

class Right(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0].asnumpy() ** 2)
    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], 2 * in_data[0].asnumpy() * out_grad[0].asnumpy())

@mx.operator.register("planted")
class Prop(mx.operator.CustomOpProp):
    def __init__(self): self.kept = {}
    def create_operator(self, ctx, shapes, dtypes):
        op = Planted()
        op.prop = self
        return op

class Planted(Right):
"""
KEEPS = """
    def forward(self, is_train, req, in_data, out_data, aux):
        global x
        {0} = in_data[0].asnumpy()
        super().forward(is_train, req, in_data, out_data, aux)
    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], 2 * {0} * out_grad[0].asnumpy())
"""
ROW_MEAN = """
    def infer_shape(self, shapes): return shapes, [shapes[0][:1]], []
    def forward(self, data): return data.mean(axis=-1)
    def backward(self, grad, data): return grad[:, None] / len(data) + 0 * data
"""
HALF = """
    writes_everything = True
    def forward(self, data, *, call):
        out = call.output()
        out[:2] = data[:2] ** 2
        return out
"""
NOT_IN_PLACE = """
    writes_everything, inplace = True, (("data", "output"),)
    def forward(self, data, *, call):
        out = call.output()
        out[:] = 1
        out *= data * data
        return out
"""
PILES_UP = """
    runs = 0
    def forward(self, is_train, req, in_data, out_data, aux):
        self.runs += 1
        self.assign(out_data[0], req[0], in_data[0].asnumpy() ** 2 * self.runs)
"""
ASSIGNS = """
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], {})
"""
SAME = "    pass\n"


def forward(result):
    return f"{ARRAY_OP}    def forward(self, data): return {result}"


def backward(result):
    return f"{ARRAY_OP}    def backward(self, grad, data): return {result}"


# The source, and what the report must say. All are checked at the shape (4, 4).
FAULTS = {
    "gradient off by 1%": (
        backward("2.02 * grad * data"),
        r"of data is .* at \(0, 0\).*1.01 times",
    ),
    "gradient's sign": (backward("-2 * grad * data"), "a sign is wrong"),
    "gradient's formula": (backward("grad * data**2"), "not the derivative"),
    "incoming gradient ignored": (backward("2 * data"), "multiply by the incoming"),
    "gradient transposed": (backward("(2 * grad * data).T"), "transposed"),
    "gradient NaN": (backward("grad * np.nan"), "is nan.*divides by zero"),
    "gradient's shape": (backward("grad.sum(0)"), "inferred shape.*not summed"),
    "gradient only when square": (ARRAY_OP + ROW_MEAN, "not square.*axis's length"),
    "no backward": (ARRAY_OP + "    backward = ophost.ArrayOp.backward", "backward is missing"),
    "shape only when square": (
        forward("data.T.copy()") + "\n    def backward(self, grad): return grad.T",
        "not square.*infer_shape is wrong",
    ),
    "inferred dtype": (
        ARRAY_OP + "    def infer_type(self, types): return types, [np.int32], []",
        "inferred dtype int32.*infer_type is wrong",
    ),
    "dtype widened": (forward("data * data * np.float64(1)"), "inferred dtype float32"),
    "half-written output": (ARRAY_OP + HALF, r"output is not written at \(2, 0\).*stops short"),
    "input overwritten": (forward("np.square(data, out=data)"), "writes into an input"),
    "unsafe in place": (ARRAY_OP + NOT_IN_PLACE, "in place of data.*`inplace`"),
    "result cached": (forward("kept.setdefault('y', data * data).copy()"), "old result"),
    "empty input": (forward("data * data + 0 * data.max()"), "empty inputs"),
    "float16 overflow": (forward("data * data * 6e4 / 6e4"), "overflow"),
    "crash": (forward("data[9]"), r"IndexError.*in forward, at .*planted.py:13"),
    "kernel disagrees": (
        ARRAY_OP + SAME + "def ophost_kernels():\n"
        "    return [ophost.Kernel('planted', lambda op, x: x * x * 1.01, priority=-1)]",
        "with the kernel",
    ),
    "undeclared dependency": (
        CLASSIC + SAME + "Prop.declare_backward_dependency = lambda self, grads, x, y: grads",
        r"in_data\[0\].*declare_backward_dependency leaves out",
    ),
    "state on a class": (CLASSIC + KEEPS.format("Planted.x"), "between forward.*in Planted.x"),
    "state on the prop": (CLASSIC + KEEPS.format("self.prop.kept[0]"), "leaks.*the prop's kept"),
    "state in a module": (CLASSIC + KEEPS.format("x"), "leaks.*the global x"),
    "state piles up in a graph": (CLASSIC + PILES_UP, "graph's second run.*must reset"),
    "unseeded randomness": (CLASSIC + ASSIGNS.format("np.random.rand(4, 4)"), "np.random"),
}

SOFTMAX = """
import mxnet as mx
import numpy as np

class Softmax(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        y = np.exp(in_data[0].asnumpy())
        self.assign(out_data[0], req[0], y / y.sum(axis=1, keepdims=True))
    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        label, y = in_data[1].asnumpy().astype(int), out_data[0].asnumpy()
        y[np.arange(len(label)), label] -= 1
        self.assign(in_grad[0], req[0], y * {factor})

@mx.operator.register("softmax")
class Prop(mx.operator.CustomOpProp):
    def __init__(self): super().__init__(need_top_grad=False)
    def list_arguments(self): return ["data", "label"]
    def infer_shape(self, shapes): return [shapes[0], shapes[0][:1]], [shapes[0]], []
    def create_operator(self, ctx, shapes, dtypes): return Softmax()
"""
SCALED_LOG = """
    scale: float
    def forward(self, data): return self.scale * np.log(data)
    def backward(self, grad, data): return self.scale * grad / data
"""


@pytest.fixture
def check(command):
    def run(source, *options):
        Path("planted.py").write_text(source)
        return command("check", "planted.py", *options)

    return run


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(check, fault):
    source, complaint = FAULTS[fault]
    status, text = check(source, "--shape", "4,4")
    assert status == 1
    assert re.search(complaint, text, re.DOTALL), text
    assert "Likely cause: " in text


@pytest.mark.parametrize(
    "source, options",
    [
        (ARRAY_OP + SAME, ["--shape", "4,4"]),
        (CLASSIC + KEEPS.format("self.x"), ["--shape", "data=4x4"]),
        (ARRAY_OP + SCALED_LOG, ["--shape", "3,4", "--param", "scale=2"]),
        (SOFTMAX.format(factor=1), ["--shape", "data=6,3"]),
        (SOFTMAX.format(factor="1 / len(y)"), ["--shape", "4,4", "--dtype", "label=int32"]),
    ],
    ids=["array", "classic", "positive domain", "loss", "mean loss"],
)
def test_a_right_operator_passes_from_shapes_alone(check, source, options):
    status, text = check(source, *options)
    assert status == 0, text
    assert "1 passed, 0 failed" in text


def test_a_wrong_loss_is_caught(check):
    status, text = check(SOFTMAX.format(factor=1.01), "--shape", "6,3")
    assert status == 1
    assert "1.01 times" in text


@pytest.mark.parametrize(
    "source, options, complaint",
    [
        (ARRAY_OP + SAME, [], "nothing was checked"),
        ("x = 1", [], "registers no operator"),
        ("\n1 / 0", [], "at line 2: ZeroDivisionError"),
        ("def", [], "SyntaxError"),
        ("raise SystemExit(0)", [], "failed to load"),
        (ARRAY_OP + SAME, ["--shape", "0,4"], "positive whole numbers"),
        (ARRAY_OP + SAME, ["--shape", "dada=4"], "Did you mean 'data'"),
        (ARRAY_OP + SAME, ["--shape", "4", "--dtype", "x=int32"], "no input 'x'"),
        (ARRAY_OP + SAME, ["--shape", "4", "--param", "x"], "NAME=VALUE"),
        (ARRAY_OP + SCALED_LOG, ["--shape", "4"], "scale (float) is required"),
        (ARRAY_OP + SCALED_LOG, ["--param", "scale=1"], "shape of data cannot be inferred"),
    ],
)
def test_what_cannot_be_checked_fails_with_a_message(check, source, options, complaint):
    status, text = check(source, *options)
    assert status == 1
    assert complaint in text


def test_targets(command, install):
    install(
        "acme_ops", ARRAY_OP + "    samples = lambda rng: [ophost.Sample('a', [rng.random(3)])]"
    )
    install("acme_broken", "raise ImportError('no libfoo')")
    assert command("check", "Acme-Ops", "planted", "Flatten").text.endswith("3 passed, 0 failed\n")
    for words, complaint in (
        ([], "--all"),
        (["plantd"], "Did you mean 'planted'"),
        (["absent.py"], "no file absent.py"),
        (["acme_broken"], "no libfoo"),
    ):
        status, text = command("check", *words)
        assert status == 1
        assert complaint in text


def test_all_counts_a_broken_plugin_as_a_failure(command, install, monkeypatch):
    install(
        "acme_ops", ARRAY_OP + "    samples = lambda rng: [ophost.Sample('a', [rng.random(3)])]"
    )
    install("acme_broken", "raise ImportError('no libfoo')")
    monkeypatch.setattr(
        "ophost.cli.checking.Host", lambda: ophost.Host(["acme_ops", "acme_broken"])
    )
    status, text = command("check", "--all")
    assert status == 1
    assert "1 passed, 1 failed" in text
