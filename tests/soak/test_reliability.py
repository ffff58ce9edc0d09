import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ophost
from ophost import engine, nd, sym
from ophost.contract import tables
from ophost.runtime.locks import fork_safe_lock
from support import run_python


def test_a_short_soak():
    script = Path(__file__).with_name("soak.py")
    subprocess.run([sys.executable, script, "2000"], check=True, timeout=300)


@pytest.mark.parametrize("is_bound", [False, True])
def test_tables_of_old_shapes_are_dropped(monkeypatch, is_bound):
    monkeypatch.setattr(tables, "_MOST_BYTES", 1000)
    made = []

    class Tabled(ophost.ArrayOp):
        def prepare(self, in_shapes, in_dtypes):
            table = np.zeros(1000)
            made.append(weakref.ref(table))
            return table

        def forward(self, data):
            return data + 1

    with ophost.Host():
        ophost.register("tabled")(Tabled)
        executor = sym.tabled(sym.var("x")).bind(ophost.cpu(), {"x": nd.zeros(1)})
        for size in range(1, 50):
            executor.forward(x=nd.zeros(size)) if is_bound else nd.tabled(nd.zeros(size))
        gc.collect()
        assert sum(table() is not None for table in made) < 20


def test_failures_that_nobody_waits_for_are_counted_and_freed():
    def fail():
        table = np.zeros(1)
        made.append(weakref.ref(table))
        raise LookupError

    made, done = [], threading.Semaphore(0)
    for _ in range(100):
        variable = engine.new_variable()
        engine.push(fail, write=[variable])
        engine.delete_variable(variable, done.release)
        done.acquire()
    gc.collect()
    assert sum(table() is not None for table in made) < 30
    with pytest.raises(LookupError) as caught:
        nd.waitall()
    assert "99 more failed" in caught.value.__notes__[-1]


def test_a_child_can_take_a_lock_that_another_thread_held():
    lock = fork_safe_lock()
    with ThreadPoolExecutor(1) as other:
        other.submit(lock.acquire).result()
        if not (child := os.fork()):
            os._exit(not lock.acquire(blocking=False))
    assert os.waitpid(child, 0)[1] == 0


def test_eight_processes_share_a_cold_cache(tmp_path):
    (tmp_path / "cheap.py").write_text("import ophost\n@ophost.kernel\ndef step(x): return x + 1\n")

    def run(value):
        code = f"import cheap; print(cheap.step({value}))"
        return run_python(code, tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache"))

    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(run, [1, 0.5] * 4)] == ["2", "1.5"] * 4
    # The worst outcome of the race: every entry of the index names one signature's code.
    assert [run(1), run(0.5)] == ["2", "1.5"]
    first, *others = tmp_path.rglob("*.nbc")
    for other in others:
        other.write_bytes(first.read_bytes())
    assert [run(1), run(0.5)] == ["2", "1.5"]


def test_a_read_only_folder_and_no_home(tmp_path):
    (tmp_path / "cheap.py").write_text("import ophost\n@ophost.kernel\ndef step(x): return x + 1\n")
    # Root can write anywhere. It first loads what another user might be unable to read.
    code = """
        import os, cheap, ophost
        ophost.kernel(lambda x: x + 1)(1)
        if os.getuid() == 0:
            os.setuid(54321)
        del os.environ["HOME"]
        print(cheap.step(1))
    """
    tmp_path.chmod(0o555)
    nowhere = {"HOME": "/", "XDG_CACHE_HOME": str(tmp_path), "NUMBA_CACHE_DIR": ""}
    assert run_python(code, tmp_path, **nowhere) == "2"
    assert not [*tmp_path.rglob("*.nbi")]


def test_a_fork_while_another_thread_fills_a_cached_property():
    code = """
        import os, signal, threading, ophost.runtime.jit as jit, ophost
        inside, go = threading.Event(), threading.Event()
        jit.compile_lazily = lambda *_: (inside.set(), go.wait())
        threading.Thread(target=lambda: ophost.kernel(lambda: 1).dispatcher).start()
        inside.wait()
        if not (child := os.fork()):
            signal.alarm(20)
            jit.compile_lazily = lambda *_: None
            ophost.kernel(lambda: 2).dispatcher
            os._exit(0)
        go.set()
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code) == "0"
