"""The rows that are whole processes: start-up, unused plugins, and each `ophost` command."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import ophost
from ophost.cli import app
from wide.interfaces import NETWORKS, weights_of
from worker import times

REPEATS, PLUGINS = 3, 50
_CHECKPOINT = "model-symbol.json model-0000.params --input data=data.npy"
COMMANDS = {
    "--help": "",
    "list": "",
    "show": "Convolution",
    "new": "acme-soft",
    "check": "relu",
    "bench": "relu --seconds 0.01",
    "doctor": "",
    "warm": "relu",
    "inspect": "model-symbol.json --shape data=7,3,31,33",
    "run": _CHECKPOINT,
    "quantize": f"{_CHECKPOINT} --output int8",
}
_FIRST_NMS = "import {} as mx; mx.nd.contrib.box_nms(mx.nd.ones((9, 6))).asnumpy()"
_FIRST_RELU = "import ophost; ophost.nd.relu(ophost.nd.ones(3))"
_MXNET_INSPECT = """import mxnet as mx
mx.viz.print_summary(mx.sym.load("model-symbol.json"), {"data": (7, 3, 31, 33)})"""
_MXNET_RUN = """import mxnet as mx, numpy as np
data, module = mx.nd.array(np.load("data.npy")), mx.mod.Module.load("model", 0)
module.bind([("data", data.shape)], for_training=False)
module.forward(mx.io.DataBatch([data]))
module.get_outputs()[0].asnumpy()"""
_PLUGIN = """import ophost

@ophost.register("{name}")
class Same(ophost.ArrayOp):
    def forward(self, data):
        return data.copy()
"""
WITHOUT_PLUGINS = "start-up: a first relu"
# What follows the module's name in each kind of entry point.
PLUGIN_KINDS = {"modules": "", "operators": ":Same"}


def _rows():
    """Each row's arguments to Python by library, and the kind of plugins that it has installed."""
    for name, library in {"numpy": "NumPy", "torch": "PyTorch"}.items():
        yield f"start-up: import {name}", {library: ["-c", f"import {name}"]}, None
    for label, code in {"import ophost": "import {}", "a first box_nms": _FIRST_NMS}.items():
        scripts = {library: ["-c", code.format(library.lower())] for library in ("ophost", "MXNet")}
        yield f"start-up: {label}", scripts, None
    yield WITHOUT_PLUGINS, {"ophost": ["-c", _FIRST_RELU]}, None
    for kind in PLUGIN_KINDS:
        key = f"{WITHOUT_PLUGINS}, with {PLUGINS} unused plugins that name {kind}"
        yield key, {"ophost": ["-c", _FIRST_RELU]}, kind
    in_mxnet = {"inspect": _MXNET_INSPECT, "run": _MXNET_RUN}
    for name, arguments in COMMANDS.items():
        peer = {"MXNet": ["-c", in_mxnet[name]]} if name in in_mxnet else {}
        own = {"ophost": ["-m", "ophost", name, *arguments.split()]}
        yield f"command: ophost {name}", own | peer, None


def commands_without_row():
    names = (command.name or command.callback.__name__ for command in app.registered_commands)
    return [f"ophost {name}" for name in names if name not in COMMANDS]


def _install_plugins(site, suffix):
    for number in range(PLUGINS):
        name = f"unused{number}"
        info = site / f"{name}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[ophost]\n{name} = {name}{suffix}\n")
        (site / f"{name}.py").write_text(_PLUGIN.format(name=name))


def _write_checkpoint(folder):
    build, shape = NETWORKS["convnet"]
    symbol = build(ophost)
    weights = weights_of(ophost, symbol, shape)
    ophost.model.save_checkpoint(str(folder / "model"), 0, symbol, *weights)
    np.save(folder / "data.npy", np.random.default_rng(0).random(shape, np.float32))


def _record(command, folder, plugins, once):
    settings = dict(os.environ)
    if plugins:
        _install_plugins(folder / plugins, PLUGIN_KINDS[plugins])
        paths = (settings.get("PYTHONPATH"), str(folder / plugins))
        settings["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def run():
        shutil.rmtree(folder / COMMANDS["new"], ignore_errors=True)
        subprocess.run(command, cwd=folder, env=settings, capture_output=True, check=True)

    try:
        # The first run warms the caches, so it is never the best.
        seconds = min(times(run, 0, 1 if once else REPEATS))
    except subprocess.CalledProcessError as error:
        return {"error": error.stderr.decode(errors="replace").strip()[-200:]}
    return {"ran": True} if once else {"seconds": seconds}


def records_of_processes(is_wanted, pythons, once):
    """For each row's key, each library's record."""
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        _write_checkpoint(Path(folder))
        for key, scripts, plugins in _rows():
            if is_wanted(key):
                print(key, file=sys.stderr)
                found[key] = {
                    library: _record([pythons[library], *arguments], Path(folder), plugins, once)
                    for library, arguments in scripts.items()
                    if library in pythons
                }
    return found
