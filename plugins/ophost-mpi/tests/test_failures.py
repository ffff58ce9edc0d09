"""`launch` fails a test whose job hangs."""

import pytest

WAITING = "\nkv.pushpull(0, x)\nx.wait_to_read()"
STARTED = "import os, signal, sys\nx = nd.ones(2)\nkv.init([0, 1], [x, x])\n"


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("raise KeyError('boom')", "rank 1 ends the job: KeyError: 'boom'"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "Killed"),
        ("sys.exit(0)", "rank 1 is at the end of the script"),
        ("kv.pushpull(1, x)", "rank 1 is at the sum of 1 as float32 (2,)"),
        ("collective.all_reduce([1.0], 'loss')", "rank 1 is at loss of float64 (1,)"),
    ],
)
def test_a_rank_that_goes_its_own_way_ends_the_job(on_ranks, ending, cause):
    assert cause in on_ranks(f"{STARTED}if rank == 1: {ending}{WAITING}", fails=True)


def test_a_disagreement_that_nobody_reads_ends_the_job(on_ranks):
    assert "the ranks disagree" in on_ranks(f"{STARTED}kv.push(rank, x)", fails=True)


def test_a_rank_that_raises_before_it_joins_ends_the_job(on_ranks):
    before = "import os\nif os.environ['PMI_RANK'] == '1': raise KeyError('boom')\n"
    output = on_ranks("", before=before, fails=True)
    assert "KeyError: 'boom'" in output
    assert "another rank ended" in output


def test_all_ranks_can_catch_a_disagreement_and_go_on(on_ranks):
    on_ranks(r"""
        with pytest.raises(collective.CollectiveError, match=r"'w' as float32 \(1,\).*\(2,\)"):
            kv.init("w", nd.ones(rank + 1))
        x = nd.ones(1)
        kv.init(["a", "b"], [x, x])
        with pytest.raises(collective.CollectiveError, match="'a'.*'b'"):
            kv.pushpull("ab"[rank], x)
            x.wait_to_read()
        y = nd.ones(1)
        kv.pushpull("a", y)
        assert y.asscalar() == 2
    """)


def test_a_forked_child_is_no_rank(on_ranks):
    on_ranks("""
        import multiprocessing
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(collective.all_reduce, [1.0]) == 1
        assert collective.all_reduce(1.0) == 2
    """)
