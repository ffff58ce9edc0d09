"""Data iterators: which rows come in which batch, and reading ahead."""

import operator
import threading

import numpy as np
import pytest
import scipy.sparse
from ophost.io import DataBatch, DataIter, NDArrayIter, PrefetchingIter, ResizeIter

import ophost as mx

ROWS = np.arange(7)


def epoch(iterator):
    found = [batch.data[0].asnumpy().tolist() for batch in iterator]
    iterator.reset()
    return found


@pytest.mark.parametrize(
    "handle, epochs",
    [
        ("pad", [[[0, 1, 2], [3, 4, 5], [6, 0, 1]]] * 2),
        ("discard", [[[0, 1, 2], [3, 4, 5]]] * 2),
        (
            "roll_over",
            [[[0, 1, 2], [3, 4, 5]], [[6, 0, 1], [2, 3, 4]], [[5, 6, 0], [1, 2, 3], [4, 5, 6]]] * 2,
        ),
    ],
)
def test_the_last_batch(handle, epochs):
    iterator = NDArrayIter(ROWS, batch_size=3, last_batch_handle=handle)
    for expected in epochs:
        assert operator.length_hint(iterator) == len(expected)
        assert epoch(iterator) == expected


def test_a_batch_may_be_larger_than_the_data():
    (batch,) = NDArrayIter(ROWS[:2], batch_size=5)
    assert batch.data[0].asnumpy().tolist() == [0, 1, 0, 1, 0] and batch.pad == 3
    rolling = NDArrayIter(ROWS[:2], batch_size=5, last_batch_handle="roll_over")
    assert [epoch(rolling) for _ in range(3)] == [[], [], [[0, 1, 0, 1, 0]]]


def test_shuffling_keeps_rows_with_their_labels_and_follows_numpys_seed():
    def orders():
        np.random.seed(0)
        iterator = NDArrayIter(ROWS, -ROWS, 7, shuffle=True)
        for _ in range(2):
            (batch,) = iterator
            assert (batch.data[0].asnumpy() == -batch.label[0].asnumpy()).all()
            yield batch.index.tolist()
            iterator.reset()

    first, second = orders()
    assert first != second and sorted(first) == sorted(second) == list(ROWS)
    assert list(orders()) == [first, second]


def test_parts_share_out_every_row():
    parts = [epoch(NDArrayIter(ROWS, num_parts=3, part_index=i)) for i in range(3)]
    assert parts == [[[0], [3], [6]], [[1], [4]], [[2], [5]]]


def test_names_and_dtypes():
    wide = mx.nd.zeros((7, 2), dtype="int64")
    iterator = NDArrayIter({"b": ROWS, "a": wide}, [ROWS, ROWS], 3, label_name="y")
    assert iterator.provide_data == [("a", (3, 2)), ("b", (3,))]
    assert [desc.name for desc in iterator.provide_label] == ["_0_y", "_1_y"]
    for described in (iterator.provide_data, iterator.next().data):
        assert [each.dtype for each in described] == [np.int64, np.float32]


def test_a_memory_map_is_read_batch_by_batch(tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", np.uint8, (7,))
    iterator = NDArrayIter(mapped, batch_size=4)
    mapped[:] = ROWS
    assert epoch(iterator) == [[0, 1, 2, 3], [4, 5, 6, 0]]


@pytest.mark.parametrize("sparse", [scipy.sparse.coo_matrix, mx.nd.sparse.csr_matrix])
def test_a_sparse_matrix_gives_csr_batches(sparse):
    dense = np.diag(ROWS).astype(np.float32)
    batches = list(NDArrayIter(sparse(dense), ROWS, 3, shuffle=True))
    assert [batch.pad for batch in batches] == [0, 0, 2]
    for batch in batches:
        assert batch.data[0].stype == "csr" and batch.data[0].dtype is np.float32
        assert (batch.data[0].asnumpy() == dense[batch.index]).all()


def test_changing_a_batch_leaves_the_data_alone():
    iterator = NDArrayIter(mx.nd.array(ROWS), batch_size=7)
    iterator.next().data[0][:] = 0
    iterator.reset()
    assert epoch(iterator) == [list(ROWS)]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"data": ROWS, "label": ROWS[1:]}, "equally many rows"),
        ({"data": ROWS, "batch_size": 0}, "batch_size"),
        ({"data": ROWS, "last_batch_handle": "keep"}, "roll_over"),
        ({"data": ROWS, "num_parts": 2, "part_index": 2}, "part_index"),
        ({"data": [1, 2]}, "array of rows"),
        ({"data": None}, "some data"),
        ({"data": np.array([2**24 + 1])}, "cannot hold"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(mx.OphostError, match=message):
        NDArrayIter(**arguments)


def test_resizing_goes_round():
    iterator = ResizeIter(NDArrayIter(ROWS[:2]), 3, reset_internal=False)
    assert [epoch(iterator), epoch(iterator)] == [[[0], [1], [0]], [[1], [0], [1]]]


def test_the_next_batch_is_read_while_this_one_is_in_use():
    second_is_read = threading.Event()

    def source():
        yield ROWS
        second_is_read.set()
        yield ROWS + 1
        raise KeyError("third")

    iterator = PrefetchingIter(source())
    iterator.reset()
    assert iterator.next().data[0][0] == 0
    assert second_is_read.wait(20)
    assert iterator.next().data[0][0] == 1
    with pytest.raises(KeyError, match="third"):
        iterator.next()
    mx.engine.wait_for_all()


def test_prefetching_joins_renames_nests_and_resets():
    sources = [PrefetchingIter(NDArrayIter(ROWS, None, 4)), NDArrayIter(-ROWS, ROWS, 4)]
    joined = PrefetchingIter(sources, rename_data=[{"data": "a"}, {"data": "b"}])
    assert joined.provide_data == [("a", (4,)), ("b", (4,))]
    batch = joined.next()
    assert [x.asnumpy()[1] for x in batch.data + batch.label] == [1, -1, 1]
    joined.reset()
    assert epoch(joined) == epoch(joined) == [[0, 1, 2, 3], [4, 5, 6, 0]]
    with pytest.raises(mx.DataError, match="number of examples"):
        list(PrefetchingIter([NDArrayIter(ROWS), NDArrayIter(ROWS[1:])]))


def test_a_plugins_iterator_joins_io():
    class Once(DataIter):
        is_done = False

        def iter_next(self):
            was_done, self.is_done = self.is_done, True
            return not was_done

        def getdata(self):
            return [mx.nd.ones(1)]

    with mx.Host(plugins=[]) as host:
        host.register(mx.Iterator("OnceIter", Once))
        (batch,) = mx.io.OnceIter()
    assert isinstance(batch, DataBatch) and batch.data[0].asscalar() == 1
    with pytest.raises(mx.UnsupportedError, match="OnceIter"):
        mx.io.OnceIter()
