import sys
from typing import NamedTuple

import pytest

from ophost import cli, compat
from ophost.runtime.context import let_cpu_stand_in


class Outcome(NamedTuple):
    status: int
    text: str


@pytest.fixture
def command(host, capsys, monkeypatch, tmp_path):
    """Runs `ophost` in this process and in an empty folder. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    # Loading a .py file changes these, as it may in a process of its own.
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    was_aliased = compat._MXNET_FINDER in sys.meta_path

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["ophost", *words])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return Outcome(stop.value.code, "".join(capsys.readouterr()))

    yield run
    for name in [name for name in sys.modules if name.partition(".")[0] == "mxnet"]:
        if not was_aliased:
            del sys.modules[name]
    let_cpu_stand_in(for_gpu=False)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a plugin of one module, for this test alone."""
    names = []

    def add(name, source):
        names.append(name)
        (tmp_path / f"{name}.py").write_text(source)
        info = tmp_path / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[ophost]\n{name} = {name}\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield add
    for name in names:
        sys.modules.pop(name, None)
