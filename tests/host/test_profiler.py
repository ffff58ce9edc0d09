"""Observers, and the profiler that is built on them."""

import json
import threading

import numpy as np
import pytest

import ophost
from ophost import autograd, bridge, nd, profiler, sym
from support import classic, run_python, square_backward, square_forward, variable


class Log(ophost.Observer):
    def __init__(self):
        self.steps, self.events = [], []

    def enter(self, event):
        self.steps.append(f"enter {event.operator}")

    def leave(self, event):
        self.steps.append(f"leave {event.operator}")
        self.events.append(event)


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ophost.Host() as host:
        classic("sq", square_forward, square_backward)
        yield host
    profiler.obey("trace", {"finished": True})
    profiler.set_config()
    profiler.dumps(reset=True)
    profiler.connect(None)


@pytest.fixture
def log():
    return Log()


def read_trace(path="profile.json", phase="X"):
    with open(path) as file:
        return [event for event in json.load(file)["traceEvents"] if event["ph"] == phase]


def counts(source=profiler):
    times = json.loads(source.dumps(format="json"))["Time"]
    return {name: row["Count"] for name, row in times.get("operator", {}).items()}


def test_a_call_that_was_cached_is_observed_only_while_there_is_an_observer(host, log):
    x = nd.ones((2, 3))
    nd.sq(x)
    host.add_observer(log)
    nd.sq(x)
    host.remove_observer(log)
    nd.sq(x)
    (event,) = log.events
    assert (event.operator, event.node, event.plugin, event.kernel) == ("sq", None, "script", None)
    assert (event.in_shapes, event.out_shapes) == ([(2, 3)], [(2, 3)])
    assert (event.in_bytes, event.out_bytes, event.thread) == (24, 24, threading.get_ident())
    plans = [found[0] for found in host._calls.values()] + list(host._plans.values())
    assert all(type(plan) is plan.__class__ for plan in plans)


def test_backward_kernel_and_nesting_are_told(host, log):
    def fast(self, ctx, shapes, dtypes):
        members = {"forward": square_forward, "backward": square_backward}
        return type("Op", (ophost.CustomOp,), members)()

    host.register(ophost.Kernel("sq", fast))
    fourth = ophost.composite("fourth")(lambda data: nd.sq(nd.sq(data)))
    x = variable([2])
    host.add_observer(log)
    with autograd.record():
        y = fourth(x)
    y.backward()
    assert x.grad.asscalar() == 32
    assert log.steps == 2 * ["enter fourth", *2 * ["enter sq", "leave sq"], "leave fourth"]
    assert [event.direction for event in log.events] == 3 * ["forward"] + 3 * ["backward"]
    first, second, outer = log.events[:3]
    assert (first.kernel, first.parent, outer.parent) == ("fast", outer, None)
    assert outer.inner_ns == sum(e.end_ns - e.start_ns for e in (first, second))


def test_a_bound_graph_is_observed_after_its_passes(host, log):
    host.register(ophost.Pass("swap", lambda net, is_train: sym.sq(sym.var("x"), name="new")))
    grad = nd.zeros(1)
    executor = sym.negative(sym.var("x")).bind(ophost.cpu(), [nd.array([3])], [grad])
    executor.forward(True)
    host.add_observer(log)
    executor.forward(True)
    executor.backward()
    host.remove_observer(log)
    executor.forward(True)
    assert [(e.node, e.direction) for e in log.events] == [("new", "forward"), ("new", "backward")]
    assert grad.asscalar() == 6


def test_what_a_bridge_has_prepared_is_observed(host, log):
    x = np.float32([3])
    prepared = bridge.arrange("sq", [x], {}, (np.ndarray,))[0].prepare(((x.shape, x.dtype),))
    host.add_observer(log)
    assert prepared.forward([x], False)[0][0] == 9
    host.remove_observer(log)
    prepared.forward([x], False)
    assert log.steps == ["enter sq", "leave sq"]


def test_leave_follows_enter_whoever_raises(host, log):
    class Faulty(ophost.Observer):
        def leave(self, event):
            raise ZeroDivisionError

    classic("boom", lambda self, is_train, req, in_data, out_data, aux: {}["key"])
    x = nd.ones(1)
    host.add_observer(log)
    with pytest.raises(KeyError):
        nd.boom(x)
    host.add_observer(Faulty())
    with pytest.raises(ZeroDivisionError):
        nd.sq(x)
    assert [type(event.error) for event in log.events] == [KeyError, type(None)]
    with pytest.raises(ophost.ParameterError, match="enter and leave"):
        host.add_observer(print)


def test_an_observer_sees_neither_its_own_calls_nor_another_host(host):
    class Computing(Log):
        def enter(self, event):
            nd.sq(x)

    x, log = nd.ones(1), Computing()
    host.add_observer(log)
    nd.sq(x)
    with ophost.Host():
        nd.negative(x)
    assert log.steps == ["leave sq"]


def test_mxnets_commands():
    x = variable([1, 2])
    profiler.set_config(profile_all=True, aggregate_stats=True, filename="out.json")
    profiler.set_state("run")
    with autograd.record():
        y = nd.sq(nd.sq(x))
    profiler.pause()
    nd.negative(x)
    profiler.resume()
    y.backward()
    profiler.dump()
    nd.sq(x)
    assert [e["name"] for e in read_trace("out.json")] == 2 * ["sq"] + 2 * ["_backward_sq"]
    assert read_trace("out.json")[0]["args"]["in_shapes"] == [[2]]
    assert counts() == {"sq": 2, "_backward_sq": 2}
    row = next(line for line in profiler.dumps(reset=True).split("\n") if line.startswith("sq"))
    assert (row.split()[1], row.split()[-4:]) == ("2", ["0.0080", "forward", "script", "-"])
    assert counts() == {}
    profiler.dump()
    assert len(read_trace("out.json")) == 4


def test_the_trace_is_bounded_and_the_table_counts_all_threads(host):
    def work():
        with host:
            for _ in range(50):
                nd.sq(x)

    x, threads = nd.ones(1), [threading.Thread(target=work) for _ in range(4)]
    with profiler.Profiler(max_events=10, profile_memory=False) as run:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert counts(run) == {"sq": 200}
    assert run.trace()["otherData"]["dropped_events"] == 190


def test_graphs_and_eager_calls_can_be_left_out():
    x = nd.ones(1)
    executor = sym.sq(sym.var("x")).bind(ophost.cpu(), [x])
    for option, left in ("profile_symbolic", "negative"), ("profile_imperative", "sq"):
        with profiler.Profiler(**{option: False}) as run:
            executor.forward(), nd.negative(x)
        assert counts(run) == {left: 1}


def test_annotations_and_their_names_stay_text():
    name, domain = 'a"\n\x1b[2J', profiler.Domain("mine")
    with profiler.Profiler(filename="profile.json") as run:
        with domain.new_task(name):
            counter = domain.new_counter("seen", np.int64(3))
            counter += 2
        domain.new_marker("here").mark("global")
    assert [(e["cat"], e["name"]) for e in read_trace()] == [("mine", name)]
    assert [e["args"] for e in read_trace(phase="C")] == [{"seen": 3}, {"seen": 5}]
    assert [e["s"] for e in read_trace(phase="i")] == ["g"]
    assert r'a"\n\x1b[2J' in run.dumps()


def test_server_commands_are_broadcast_and_give_one_trace():
    with pytest.raises(ophost.OphostError, match="distributed KVStore"):
        profiler.set_state("run", profile_process="server")
    x = nd.ones(1)
    profiler.connect(lambda *command: 2 * [profiler.obey(*json.loads(json.dumps(command)))])
    profiler.set_config(filename="all.json", profile_process="server")
    profiler.set_state("run", profile_process="server")
    nd.sq(x)
    profiler.dump(profile_process="server")
    assert [(e["pid"], e["name"]) for e in read_trace("all.json")] == [(0, "sq"), (1, "sq")]


def test_no_rank_replaces_the_shared_trace_at_exit(tmp_path):
    code = """
        from ophost import profiler
        profiler.connect(lambda *command: 2 * [profiler.obey(*command)])
        profiler.set_config(filename="profile.json", profile_process="server")
        profiler.set_state("run", "server")
        marker = profiler.Domain("d").new_marker("m")
        marker.mark()
        profiler.dump(False, "server")
        marker.mark()
    """
    run_python(code, cwd=tmp_path)
    assert [e["pid"] for e in read_trace(phase="i")] == [0, 1]


def test_a_named_file_is_written_at_exit_and_a_child_starts_empty(tmp_path):
    code = """
        import os, sys, ophost as mx
        mx.profiler.set_config(filename="profile.json", continuous_dump=True)
        mx.profiler.set_state("run")
        mx.profiler.Marker(mx.profiler.Domain("d"), "m").mark()
        mx.profiler.Counter(mx.profiler.Domain("d"), "parent", 1)
        if not os.fork():
            sys.exit(print("parent" in mx.profiler.dumps()))
        os.wait()
    """
    assert run_python(code, cwd=tmp_path) == "False"
    assert [e["name"] for e in read_trace(phase="i")] == ["m"]


@pytest.mark.parametrize(
    "command",
    [
        lambda: profiler.set_config(file_name="x"),
        lambda: profiler.set_config(filename=3),
        lambda: profiler.set_config(max_events=0),
        lambda: profiler.set_config(profile_all="maybe"),
        lambda: profiler.set_state("go"),
        lambda: profiler.pause("client"),
        lambda: profiler.dumps(format="csv"),
        lambda: profiler.dumps(sort_by="name"),
        lambda: profiler.Counter(profiler.Domain("d"), "c", float("nan")),
    ],
)
def test_bad_arguments(command):
    with pytest.raises(ophost.ParameterError):
        command()
