"""The operator reference and the type stubs."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

CALLS = """\
import numpy as np
import ophost
from ophost import nd, sym
from ophost.nd import contrib

x = nd.zeros((1, 3, 8, 8))
nd.Convolution(x, x, kernel=(3, 3), num_filter=4, no_bias=True, out=x)
nd.reshape(np.ones(4), (2, -1))
nd.concat(x, x, dim=1)
nd.maximum(x, 0)
nd.op.relu(x)
nd._internal._plus_scalar(x, scalar=2)
ophost.random.seed(1)
ophost.random.uniform(0, 1, shape=(2, 3), ctx=ophost.cpu())
contrib.ROIAlign(x, x, pooled_size=[7, 7], spatial_scale=0.5)
net: sym.Symbol = sym.FullyConnected(sym.var("data"), num_hidden=np.int64(3), name="fc")
nd.from_another_plugin(x, anything=1)
sym.contrib.from_another_plugin(net, anything=1)
nd.Convolution(x, x, kernel=(3, 3), num_filters=4)  # call-arg
nd.Activation(x, act_type="rleu")  # arg-type
nd.relu(net)  # arg-type
nd.expand_dims(x)  # call-arg
nd.contrib.ROIAlign(x, x, pooled_size=(7.5, 7), spatial_scale=1)  # arg-type
ophost.sym.FullyConnected(net, num_hidden=2.5)  # arg-type
ophost.contrib.sym.box_nms(net, overlap=0.5)  # call-arg
nd.random_normal(sigma=2)  # call-arg
"""


def test_the_generated_files_are_current():
    command = [sys.executable, ROOT / "tools" / "generate.py", "--check"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_mypy_accepts_right_calls_and_rejects_wrong_ones(tmp_path):
    (tmp_path / "calls.py").write_text(CALLS)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "calls.py"]
    settings = {**os.environ, "MYPYPATH": str(ROOT / "host"), "PYTHONPATH": ""}
    run = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)
    found = re.findall(r"calls.py:(\d+): error: .*\[([\w-]+)\]$", run.stdout, re.MULTILINE)
    lines = enumerate(CALLS.splitlines(), 1)
    expected = [(str(number), line.partition("# ")[2]) for number, line in lines if "#" in line]
    assert found == expected, run.stdout + run.stderr


def test_an_operator_is_found_without_importing_the_others():
    """Fails while a manifest is stale: run `python tools/generate.py`."""
    code = "import sys, ophost; ophost.nd.contrib.box_nms; print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    loaded = set(run.stdout.split())
    assert "ophost_ops.vision.boxes.box_nms" in loaded
    others = "vision.boxes.proposal vision.sampling nn.convolution tensor.unary random.samplers"
    assert not loaded & {"ophost.graph", *(f"ophost_ops.{name}" for name in others.split())}
