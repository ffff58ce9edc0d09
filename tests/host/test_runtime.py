"""The memory pool, the thread pool, and numba and C kernels."""

import os
import subprocess
import sysconfig
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ophost
from ophost import kernel, nd, parallel_for
from ophost.build import compiler_flags
from ophost.runtime.memory import MemoryPool
from support import classic, run_python, square_forward

FLOAT = np.dtype("float32")


class TestMemoryPool:
    def test_a_block_is_aligned_and_reused_only_once_no_view_holds_it(self):
        pool = MemoryPool(limit=1 << 20)
        array = pool.empty((200, 100), FLOAT)
        address, view = array.ctypes.data, array[3].view("uint8").reshape(4, -1).T
        del array
        assert address % 64 == 0 and pool.idle_bytes == 0
        del view
        assert pool.empty((19_999,), FLOAT).ctypes.data == address

    def test_idle_memory_is_bounded(self):
        pool = MemoryPool(limit=1 << 20)
        for size in range(20_000, 400_000, 7_000):
            pool.empty((size,), FLOAT)
            assert pool.idle_bytes <= pool.limit

    def test_calls_with_ever_new_shapes_and_parameters_keep_memory_flat(self, host, monkeypatch):
        monkeypatch.setattr("ophost.dispatch.keys._MOST_ENTRIES", 16)
        alive = weakref.WeakSet()
        classic("sq", square_forward, __init__=lambda self, n: alive.add(self))
        for n in range(100):
            nd.sq(nd.ones(1 + n % 7), n=n)
            assert 0 < len(alive) <= 2 * 16  # a prop for each entry of the two caches


@kernel
def _count_cell(column, row, counts):
    if counts[row, column] < 0:
        raise ValueError("negative")
    counts[row, column] += 1


@kernel
def _count_row(row, counts):
    parallel_for(_count_cell, counts.shape[1], (row, counts))


@kernel
def count_all(counts):
    parallel_for(_count_row, len(counts), (counts,))


class TestParallelFor:
    @pytest.fixture(params=[1, 2, 7], autouse=True)
    def threads(self, request):
        before = ophost.get_num_threads()
        ophost.set_num_threads(request.param)
        yield
        ophost.set_num_threads(before)

    def test_nested_and_concurrent_jobs_run_each_task_once(self):
        def work(rows):
            counts = np.zeros((rows, 5), np.int64)
            for _ in range(300):
                count_all(counts)
            return (counts == 300).all()

        with ThreadPoolExecutor(4) as callers:
            assert all(callers.map(work, [0, 1, 2, 3, 100, 1001]))

    def test_a_tasks_exception_is_raised_and_the_pool_goes_on(self):
        counts = np.zeros((500, 3), np.int64)
        counts[[77, 400], 1] = -1
        with pytest.raises(ValueError, match="negative"):
            count_all(counts)
        counts[:] = 0
        count_all(counts)
        assert (counts == 1).all()


def test_bad_settings_are_refused():
    with pytest.raises(ophost.ParameterError):
        ophost.set_num_threads(0)
    with pytest.raises(ophost.ContractError):
        kernel(fastmath=True)
    with pytest.raises(ophost.ParameterError, match="cannot run"), ophost.instruction_set("z80"):
        pass


def test_a_forked_child_has_a_working_pool_and_the_process_exits():
    code = """
        import os, numpy as np, ophost
        data = np.ones((4, 8, 200, 200), np.float32)
        def work():
            y = ophost.nd.Pooling(ophost.nd.contrib.quadratic(data, a=2), kernel=(2, 2))
            return bool((y == 2).all())
        assert work()
        child = os.fork()
        if child == 0:
            os._exit(0 if work() and work() else 1)
        print(os.waitpid(child, 0)[1], work(), ophost.get_num_threads())
    """
    assert run_python(code, OPHOST_NUM_THREADS="3") == "0 True 3"


class TestKernelCache:
    CODE = "import main; print(main.run(1), sum(main.run.dispatcher.stats.cache_hits.values()))"

    @pytest.fixture
    def folder(self, tmp_path):
        (tmp_path / "main.py").write_text(
            "import ophost\nfrom helper import step\n@ophost.kernel\ndef run(x): return step(x)\n"
        )
        self.write_helper(tmp_path, 10)
        return tmp_path

    @staticmethod
    def write_helper(folder, amount):
        source = f"import ophost\n@ophost.kernel\ndef step(x): return x + {amount}\n"
        (folder / "helper.py").write_text(source)

    def test_it_is_used_until_a_helper_changes_or_it_is_damaged(self, folder):
        run = lambda: run_python(self.CODE, folder, NUMBA_CACHE_DIR=str(folder / "cache"))  # noqa: E731
        assert [run(), run()] == ["11 0", "11 1"]
        self.write_helper(folder, 200)
        assert run() == "201 0"
        for index in folder.rglob("*.nbi"):
            index.write_bytes(b"damaged")
        assert run() == "201 0"

    @pytest.mark.parametrize("has_home", [True, False])
    def test_it_is_read_from_an_installation_that_is_now_read_only(self, folder, has_home):
        assert run_python(self.CODE, folder, NUMBA_CACHE_DIR="") == "11 0"
        # Root can write anywhere, so the refusal is made in the probe that numba uses.
        locked = str(folder / "__pycache__") if has_home else "/"
        refusing = (
            "import tempfile; make = tempfile.TemporaryFile\n"
            f"tempfile.TemporaryFile = lambda dir: open('/', 'w') if dir.startswith({locked!r}) "
            "else make(dir=dir)\n"
        )
        settings = {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(folder / "home")}
        assert run_python(refusing + self.CODE, folder, **settings) == "11 1"

    def test_kernels_run_with_nowhere_to_write(self, folder):
        blocker = folder / "__pycache__"  # a file, which stops even root from making the folder
        blocker.write_text("")
        nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocker / "no"))
        assert run_python(self.CODE, folder, **nowhere) == "11 0"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    source = tmp_path_factory.mktemp("c") / "twice.c"
    source.write_text("""
#include "ophost.h"
typedef struct { const float *in; float *out; } Job;
static int task(void *closure, int64_t i) {
    Job *job = closure;
    job->out[i] = 2 * job->in[i];
    return job->in[i] < 0 ? 7 : OPH_OK;
}
OPH_EXPORT int twice(const float *restrict in, float *out, int64_t count) {
    return oph_parallel_for(task, &(Job){in, out}, count, INT64_MAX);
}
OPH_EXPORT int64_t vector_bytes(void) { return OPH_VECTOR_BYTES; }
""")
    compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC")).split()
    for variant in ophost.instruction_sets():
        target = source.with_name(f"_twice_{variant}.abi3.so")
        flags = ["-shared", "-fPIC", *compiler_flags(variant)]
        subprocess.run([*compiler, *flags, source, "-o", target], check=True)
    return ophost.CLibrary(source)


class TestCLibrary:
    def test_each_variant_is_reachable(self, library):
        data, out = np.arange(1000, dtype=FLOAT), np.zeros(1000, FLOAT)
        for variant in ophost.instruction_sets():
            with ophost.instruction_set(variant):
                library.twice(data, out, data.size)
                assert library.vector_bytes() == {"avx2": 32, "avx5": 64}.get(variant[:4], 16)
            assert (out == 2 * data).all()

    def test_arrays_and_the_status_are_checked(self, library):
        good = np.ones(4, FLOAT)
        read_only = np.broadcast_to(good, 4)
        for data, out in ((np.ones(4), good), (good[::2], good), (good, read_only), ([1], good)):
            with pytest.raises(ophost.ContractError, match="cannot take this array"):
                library.twice(data, out, 2)
        with pytest.raises(ophost.DataError, match="status 7"):
            library.twice(-good, good, 4)
