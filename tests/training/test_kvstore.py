import numpy as np
import pytest

import ophost
from ophost import autograd, collective, kv, nd
from support import listed


def pulled(store, key, shape=2):
    out = nd.zeros(shape)
    store.pull(key, out)
    return listed(out)


def rows(values, indices):
    return nd.sparse.row_sparse_array((np.float32(values), indices), shape=(4, 1))


@pytest.fixture
def store():
    store = kv.create()
    store.init([3, 5], [nd.ones(2), nd.zeros(2)])
    return store


@pytest.mark.parametrize("name", ["local", "device", "LOCAL", "local_allreduce_cpu"])
def test_local_stores_have_one_worker(name):
    store = ophost.kvstore.create(name)
    assert (store.type, store.rank, store.num_workers) == (name.lower(), 0, 1)


def test_a_push_replaces_the_value_with_the_sum_of_its_arrays(store):
    store.push([3, 5, 3], [[nd.array([1, 2]), nd.array([10, 20])], nd.ones(2), nd.ones(2)])
    assert (pulled(store, 3), pulled(store, 5)) == ([12, 23], [1, 1])


def test_the_store_shares_no_memory_and_no_tape_with_its_user(store):
    first, second = nd.ones(2), nd.ones(2)
    second.attach_grad()
    store.init(7, first)
    with autograd.record():
        store.push(3, second)
    first[:] = second[:] = 9
    assert pulled(store, 7) == pulled(store, 3) == [1, 1]


def test_pushpull_and_broadcast_fill_every_output(store):
    values, outs = [nd.ones(2), nd.ones(2) * 2], [nd.zeros(2), nd.zeros(2, dtype="float64")]
    store.pushpull(3, values)
    store.broadcast(9, nd.array([4, 5]), outs)
    assert [listed(x) for x in values + outs] == [[3, 3], [3, 3], [4, 5], [4, 5]]


def test_an_updater_gets_the_key_the_sum_and_the_value():
    store, keys = kv.create(), []

    def update(key, total, value):
        keys.append(key)
        value += 2 * total

    store.init("w", nd.ones(2))
    store._set_updater(update)
    store.push("w", [nd.ones(2), nd.ones(2)])
    assert (keys, pulled(store, "w")) == (["w"], [5, 5])


def test_an_optimizer_goes_on_from_its_saved_states(store, tmp_path):
    other = kv.create()
    other.init(3, nd.zeros(2))
    for each in (store, other):
        each.set_optimizer(ophost.optimizer.SGD(learning_rate=1, momentum=0.5))
    store.push(3, nd.ones(2))
    store.save_optimizer_states(tmp_path / "states")
    other.load_optimizer_states(tmp_path / "states")
    for each in (store, other):
        each.push(3, nd.ones(2))
    assert pulled(store, 3) == pulled(other, 3) == [-1.5, -1.5]


@pytest.mark.parametrize("stype", ["row_sparse", "default"])
def test_row_sparse_pull_gives_just_the_rows_asked_for(stype):
    store, outs = kv.create(), [rows([[9]], [0]), rows([[9]], [0])]
    store.init("table", rows([[1], [3]], [1, 3]).tostype(stype))
    store.row_sparse_pull("table", outs, row_ids=[nd.array([2, 1, 2]), nd.array([3])])
    assert [(listed(x.indices), listed(x.data)) for x in outs] == [
        ([1, 2], [[1], [0]]),
        ([3], [[3]]),
    ]
    with pytest.raises(ophost.BoundsError, match="from 0 to 3"):
        store.row_sparse_pull("table", outs[0], row_ids=nd.array([4]))


def test_sparse_pushes_stay_sparse_and_pull_skips_sparse_outputs_unless_told():
    store, out = kv.create(), rows([[9]], [0])
    store.init(0, rows([[1]], [0]))
    store.push(0, [rows([[1], [2]], [1, 3]), rows([[5]], [3])])
    store.pull(0, out)
    assert listed(out.indices) == [0]
    store.pull(0, out, ignore_sparse=False)
    assert (listed(out.indices), listed(out.data)) == ([1, 3], [[1], [7]])
    assert pulled(store, 0, (4, 1)) == [[0], [1], [0], [7]]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda store: store.init(3, nd.ones(2)), "only once"),
        (lambda store: store.init("w", nd.ones(2)), "all integers or all strings"),
        (lambda store: store.push(4, nd.ones(2)), "4 has not been initialized"),
        (lambda store: store.push([3, 5], [nd.zeros(2), nd.ones(3)]), r"\(2,\), not \(3,\)"),
        (lambda store: store.pushpull(3, nd.zeros(2), nd.ones(3)), r"\(2,\), not \(3,\)"),
        (lambda store: store.push([3, 5], nd.ones(2)), "list of 2 values"),
        (lambda store: store.push(3.0, nd.ones(2)), "integer or a string"),
        (lambda store: store.pull(3), "NDArrays"),
        (lambda store: store.row_sparse_pull(3, nd.ones(2), row_ids=nd.ones(1)), "row_sparse"),
        (lambda store: store.save_optimizer_states("unwritten"), "set_optimizer"),
        (lambda store: store.set_gradient_compression({"type": "2bit"}), "compress"),
    ],
)
def test_misuse_is_named_and_changes_nothing(store, misuse, message):
    with pytest.raises(ophost.OphostError, match=message):
        misuse(store)
    assert pulled(store, 3) == [1, 1]


def test_dist_sync_without_its_plugin_says_what_to_install():
    with ophost.Host(plugins=[]), pytest.raises(ophost.PluginError, match="install ophost-mpi"):
        kv.create("dist_sync")


def test_a_registered_store_is_created_by_name():
    with ophost.Host(plugins=[]):

        @kv.KVStoreBase.register
        class Mine(kv.KVStoreBase):
            pass

        assert isinstance(kv.create("Mine"), Mine)


def test_a_single_process_is_a_job_of_one_rank():
    values = np.arange(3.0)
    total = collective.all_reduce(values)
    assert (collective.rank(), collective.num_ranks(), total.tolist()) == (0, 1, [0, 1, 2])
    assert not np.shares_memory(total, values)
    with pytest.raises(ophost.DTypeError):
        collective.all_reduce(["text"])
