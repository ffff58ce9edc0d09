import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ophost import FileFormatError, InputError, model, nd, sym
from ophost.array.atomic import atomic_write
from support import run_python

SAVES = {
    "x.params": "nd.save('x.params', nd.ones(5000))",
    "x.npz": "nd.save('x.npz', nd.ones(5000))",
    "x.safetensors": "nd.save('x.safetensors', nd.ones(5000))",
    "x.json": "sym.var('v' * 20000).save('x.json')",
}
# The system refuses to write past this size, as it would on a full disk.
LIMITED = """
import resource, signal
from ophost import model, nd, sym
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
"""


@pytest.mark.parametrize("name", SAVES)
def test_a_save_that_runs_out_of_room_leaves_only_the_old_file(tmp_path, name):
    (tmp_path / name).write_text("old")
    script = f"{LIMITED}try: {SAVES[name]}\nexcept OSError as error: print(error.filename)"
    assert run_python(script, tmp_path) == name
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "old"}


def test_a_save_that_is_killed_leaves_the_old_file(tmp_path):
    (tmp_path / "x.params").write_text("old")
    killer = "import os; os.fsync = lambda file: signal.raise_signal(signal.SIGKILL)"
    script = f"{LIMITED}{killer}\nnd.save('x.params', nd.ones(5))"
    assert (
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    )
    assert (tmp_path / "x.params").read_text() == "old"


@pytest.mark.parametrize("name, size", [("v" * 2000, 1), ("v", 5000)], ids=["symbol", "weights"])
def test_a_checkpoint_keeps_both_old_files_if_either_fails(tmp_path, name, size):
    old = {"net-symbol.json": "old", "net-0000.params": "old"}
    for file, text in old.items():
        (tmp_path / file).write_text(text)
    save = f"model.save_checkpoint('net', 0, sym.var({name!r}), dict(v=nd.ones({size})), dict())"
    assert run_python(f"{LIMITED}try: {save}\nexcept OSError: print('no')", tmp_path) == "no"
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == old


def test_a_link_is_followed_and_a_private_file_stays_private_throughout(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(mode=0o600)
    link.symlink_to(target)
    with atomic_write(link) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600
        file.write(b"new")
    assert link.is_symlink()
    assert (target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (b"new", 0o600)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as threads:
        received = threads.submit(pipe.read_bytes)
        nd.save(pipe, nd.ones(1))
    assert pipe.is_fifo()
    assert int(nd.load_frombuffer(received.result())[0]) == 1


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write to any file")
def test_a_write_protected_file_is_kept(tmp_path):
    (tmp_path / "kept").touch(mode=0o444)
    with pytest.raises(PermissionError, match="kept"):
        nd.save(tmp_path / "kept", nd.ones(1))


@pytest.mark.parametrize("place", ["absent/x.params", "file/x.params", "."])
def test_an_error_names_the_path_that_was_given(tmp_path, place):
    (tmp_path / "file").touch()
    with pytest.raises(OSError) as caught:
        nd.save(str(tmp_path / place), nd.ones(1))
    assert caught.value.filename == str(tmp_path / place)


def normalised():
    return sym.BatchNorm(sym.var("data"), name="bn")


def test_a_checkpoint_comes_back_in_its_groups(tmp_path):
    arguments, states = {"bn_gamma": nd.full(1, 2)}, {"bn_moving_var": nd.full(1, 3)}
    model.save_checkpoint(tmp_path / "net", 12, normalised(), arguments, states)
    assert sorted(os.listdir(tmp_path)) == ["net-0012.params", "net-symbol.json"]
    symbol, *groups = model.load_checkpoint(tmp_path / "net", 12)
    assert symbol.tojson() == normalised().tojson()
    values = [{name: int(x) for name, x in group.items()} for group in groups]
    assert values == [{"bn_gamma": 2}, {"bn_moving_var": 3}]
    with pytest.raises(InputError, match="bn_beta, bn_moving_mean"):
        symbol.bind(None, groups[0] | {"data": nd.ones((1, 1))}, aux_states=groups[1])


def test_names_without_a_prefix_are_sorted_by_the_graph(tmp_path):
    normalised().save(tmp_path / "net-symbol.json")
    nd.save(tmp_path / "net-0000.params", dict.fromkeys(["bn_beta", "bn_moving_var"], np.ones(1)))
    _, arguments, states = model.load_checkpoint(tmp_path / "net", 0)
    assert (list(arguments), list(states)) == (["bn_beta"], ["bn_moving_var"])


@pytest.mark.parametrize("contents", [[np.ones(1)], {"w": np.ones(1), "arg:w": np.zeros(1)}])
def test_weights_need_distinct_names(tmp_path, contents):
    nd.save(tmp_path / "net-0000.params", contents)
    with pytest.raises(FileFormatError, match="net-0000"):
        model.load_params(tmp_path / "net", 0)
