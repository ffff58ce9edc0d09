import json

import pytest

SUMS = """
    assert (collective.rank(), collective.num_ranks()) == (rank, ranks)
    everyone = ranks * (ranks + 1) // 2
    shapes = {"small": (2, 3), "empty": (0, 2), "beyond the window": (3_000_001,), "last": (1,)}
    for dtype in ("float32", "float16", "int64"):
        keys = [f"{name} {dtype}" for name in shapes]
        ramps = [(np.arange(np.prod(s)) % 97).reshape(s).astype(dtype) for s in shapes.values()]
        own = [nd.array(ramp * (rank + 1), dtype=dtype) for ramp in ramps]
        outs = [nd.zeros(shape, dtype=dtype) for shape in shapes.values()]
        kv.broadcast(keys, own, outs)
        assert all(np.array_equal(out.asnumpy(), ramp) for out, ramp in zip(outs, ramps))
        kv.push(keys, own)
        kv.pull(keys, outs)
        own[2][:] = 0  # waits until it has been sent
        assert all(np.array_equal(x.asnumpy(), ramp * everyone) for x, ramp in zip(outs, ramps))
    assert collective.all_reduce(rank + 1) == everyone
    with collective.alone():
        assert collective.all_reduce(rank + 1) == rank + 1
"""


@pytest.mark.parametrize("ranks", [None, 3])
def test_all_start_from_rank_0_and_get_the_sums(on_ranks, ranks):
    on_ranks(SUMS, ranks=ranks)


def test_sums_cross_machines(on_ranks):
    check = "    assert kv.job.machine.size < ranks\n"
    on_ranks(SUMS + check, ranks=3, MPIR_CVAR_NUM_CLIQUES="2")  # MPICH pretends to have two


def test_a_push_returns_before_the_other_rank_pushes_and_holds_up_no_operator(on_ranks):
    on_ranks("""
        import os, time
        kv.init(0, nd.zeros(1))
        while rank == 1 and not os.path.exists("pushed"):
            time.sleep(0.01)
        value = nd.array([rank + 1])
        kv.pushpull(0, value)
        open("pushed", "w").close()
        assert collective.all_reduce([10.0]) == 20
        assert value.asscalar() == 3
    """)


def test_an_optimizer_gives_all_ranks_the_same_weights(on_ranks):
    on_ranks("""
        weight = nd.array([8 + rank])
        kv.init("w", weight)
        kv.set_optimizer(mx.optimizer.SGD(learning_rate=1, momentum=0.5))
        for _ in range(2):
            kv.pushpull("w", nd.array([rank + 0.5]), weight)
        assert weight.asscalar() == 8 - 2 - 3
    """)


def test_rows_travel_sparse(on_ranks):
    code = """
        shape = (10**12, 2)  # too large for anything to be made dense
        def rows(indices, value):
            values = np.full((len(indices), 2), value, np.float32)
            return nd.sparse.row_sparse_array((values, np.int64(indices)), shape=shape)
        out = rows([], 0)
        kv.broadcast("table", rows([rank + 5], 7), out)
        assert out.indices.asnumpy().tolist() == [5]
        kv.push("table", rows([[1, 10**11], [0, 1], []][rank], rank + 1))
        kv.row_sparse_pull("table", out, row_ids=nd.array([10**11, 1, 2], dtype="int64"))
        assert out.indices.asnumpy().tolist() == [1, 2, 10**11]
        assert out.data.asnumpy().tolist() == [[3, 3], [0, 0], [1, 1]]
    """
    on_ranks(code, ranks=3)


def test_ranks_share_the_cores_unless_told_how_many_to_take(on_ranks):
    code = "import os\ncores = len(os.sched_getaffinity(0))\nassert mx.get_num_threads() == {}"
    on_ranks(code.format("max(cores // 2, 1)"), OPHOST_NUM_THREADS="")
    on_ranks(code.format("3"), OPHOST_NUM_THREADS="3")


@pytest.mark.parametrize(("commands", "dumps"), [("rank == 0", True), (True, True), (True, False)])
def test_the_profiler_writes_one_trace_of_all_ranks(on_ranks, tmp_path, commands, dumps):
    on_ranks(f"""
        def command(function, *args, **options):
            if {commands}:
                function(*args, profile_process="server", **options)
            kv.barrier()
        command(mx.profiler.set_config, filename="all.json")
        command(mx.profiler.set_state, "run")
        command(mx.profiler.pause)
        nd.sin(nd.ones(1))
        kv.barrier()
        command(mx.profiler.resume)
        if rank == 1:
            import time
            time.sleep(0.5)  # the dump must wait for this rank
        nd.cos(nd.ones(1))
        if {dumps}:
            command(mx.profiler.dump)
    """)
    events = json.loads((tmp_path / "all.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event["name"] == "cos"} == {0, 1}
    assert not [event for event in events if event["name"] == "sin"]
