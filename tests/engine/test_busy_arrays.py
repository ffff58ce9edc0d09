"""An array that the engine is using makes its users wait, by every route."""

import pickle
import threading
import types

import numpy as np
import pytest

import ophost
from ophost import autograd, engine, nd, sym
from ophost.runtime.engine import ENGINE
from support import listed, run_python, variable


@pytest.fixture
def someone_waits(monkeypatch):
    """Set when the main thread blocks. Work that waits for it ends late for any other caller."""
    event, park = threading.Event(), ENGINE.park
    monkeypatch.setattr(ENGINE, "park", lambda *arguments: (event.set(), park(*arguments))[1])
    yield event
    event.set()


def _saved(array, folder):
    nd.save(folder / "a.params", [array])
    return nd.load(folder / "a.params")[0]


def _assigned(array):
    target = nd.zeros(array.shape)
    target[:] = array
    return target


def _gradient(array):
    x = variable([0, 0])
    with autograd.record():
        y = x + 0
    y.backward(array)
    return x.grad


READS = {
    "asnumpy": lambda x, folder: x.asnumpy(),
    "operator": lambda x, folder: x + 0,
    "indexing": lambda x, folder: x[[0, 1]],
    "as an index": lambda x, folder: nd.arange(9)[x],
    "as a value": lambda x, folder: _assigned(x),
    "numpy": lambda x, folder: np.array(x),
    "dlpack": lambda x, folder: np.from_dlpack(x).copy(),
    "pickle": lambda x, folder: pickle.loads(pickle.dumps(x)),
    "save": _saved,
    "executor": lambda x, folder: (sym.var("x") + 0).eval(x=x)[0],
    "head gradient": lambda x, folder: _gradient(x),
}
WRITES = {
    "assignment": lambda x: x.__setitem__(slice(None), 9),
    "element": lambda x: x.__setitem__(0, 9),
    "in place": lambda x: x.__iadd__(9),
    "out": lambda x: nd.relu(nd.ones(2), out=x),
    "dlpack": lambda x: np.from_dlpack(x).fill(9),
    "executor": lambda x: (sym.var("x") + 0).bind(None, {"x": x}).forward(x=nd.ones(2)),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reading_a_view_waits_for_the_writer(read, someone_waits, tmp_path):
    whole = nd.zeros((2, 2))
    view = whole[1]
    engine.push(lambda: (someone_waits.wait(), whole.__setitem__(..., 7)), write=[whole])
    assert np.array(read(view, tmp_path)).tolist() == [7, 7]


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reading_a_view_raises_the_writers_exception(read, tmp_path):
    whole = nd.zeros((2, 2))
    view = whole[1]
    engine.push(lambda: int("seven"), write=[whole])
    with pytest.raises(ValueError, match="seven") as caught:
        read(view, tmp_path)
    assert type(caught.value) is ValueError
    assert "operator" not in " ".join(caught.value.__notes__)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writing_a_view_waits_for_the_reader(write, someone_waits):
    whole, seen = nd.zeros((2, 2)), []
    view = whole[1]
    engine.push(lambda: (someone_waits.wait(), seen.append(listed(whole))), read=[whole])
    assert listed(view) == [0, 0]
    assert not someone_waits.is_set()
    write(view)
    assert seen == [[[0, 0], [0, 0]]]
    assert view[0].asscalar() != 0


def test_a_failed_array_raises_until_it_is_overwritten_whole():
    x = nd.zeros(2)
    engine.push(lambda: 1 / 0, write=[x])
    for use in (x.wait_to_read, x.asnumpy, lambda: x.__setitem__(0, 1), x.wait_to_write):
        with pytest.raises(ZeroDivisionError):
            use()
    x[:] = 4
    assert listed(x) == [4, 4]


def test_a_seen_failure_skips_later_readers_but_not_writers():
    x, log = nd.zeros(1), []
    engine.push(lambda: 1 / 0, write=[x])
    with pytest.raises(ZeroDivisionError):
        nd.waitall()
    engine.push(lambda: log.append("read"), read=[x])
    engine.push(lambda: x.__setitem__(0, 2), write=[x])
    with pytest.raises(ZeroDivisionError):
        nd.waitall()
    assert (log, listed(x)) == ([], [2])


def test_a_function_cannot_write_what_it_only_reads():
    x = nd.zeros(1)
    engine.push(lambda: x.__setitem__(0, 1), read=[x])
    with pytest.raises(ophost.ReadOnlyError, match="only in `read`"):
        nd.waitall()
    assert listed(x) == [0]


def test_a_queued_write_invalidates_what_was_derived_and_saved(someone_waits):
    @ophost.register("cached_sum")
    class CachedSum(ophost.ArrayOp):
        derives = True

        def forward(self, data, *, call):
            return data * 0 + call.derived(0, "sum", data.sum)

    x = variable([1, 2])
    with autograd.record():
        y = x * x
    assert listed(nd.cached_sum(x)) == [3, 3]
    memory = x._data  # so only the engine can tell of the write
    engine.push(lambda: (someone_waits.wait(), memory.fill(5)), write=[x])
    with pytest.raises(ophost.GradientError, match="overwritten"):
        y.backward()
    assert listed(nd.cached_sum(x)) == [10, 10]


def test_the_thread_that_holds_the_callback_may_use_the_arrays():
    x = nd.zeros(1)

    def finish(on_complete):
        x[:] = x + 1
        on_complete()

    def finish_in_block(job):
        with job.on_complete:
            x[:] = x * 10

    def start_with_job(on_complete):
        job = types.SimpleNamespace(on_complete=on_complete)
        threading.Thread(target=finish_in_block, args=[job]).start()

    engine.push_async(lambda done: threading.Thread(target=finish, args=[done]).start(), write=x)
    engine.push_async(start_with_job, write=x)
    assert listed(x) == [10]


def test_arrays_stop_testing_for_the_engine_once_it_has_none():
    code = """
        from ophost import engine, nd
        slot, x = vars(nd.NDArray)["_data"], nd.zeros(1)
        engine.push(x.asnumpy, write=[x])
        nd.waitall()
        for _ in range(10_001):
            x.asnumpy()
        print(vars(nd.NDArray)["_data"] is slot)
    """
    assert run_python(code) == "True"
