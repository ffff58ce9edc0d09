"""Order, overlap and failures of pushed functions. Events and barriers stand in for clocks."""

import asyncio
import functools
import gc
import random
import threading
import weakref

import pytest

import ophost
from ophost import engine, nd
from ophost.runtime import workers

PATIENCE = 30


def fail():
    raise KeyError("boom")


def test_random_pushes_from_four_threads_give_the_result_of_running_them_in_order():
    count, order, turn = 24, [], threading.Lock()
    variables = [engine.new_variable() for _ in range(count)]

    def apply(values, seen, step, read, write):
        seen[step] = digest = hash((step, *(values[i] for i in (*read, *write))))
        for index in write:
            values[index] = hash((digest, index))

    def finish_later(job, on_complete):
        engine.push(lambda: (job(), on_complete()))

    def pusher(seed):
        rng = random.Random(seed)
        for number in range(25_000):
            read, write = (rng.sample(range(count), rng.randrange(3)) for _ in range(2))
            step = (seed * 25_000 + number, read, write)
            job, push = functools.partial(apply, values, seen, *step), engine.push
            if number % 50 == 0:
                job, push = functools.partial(finish_later, job), engine.push_async
            sets = [variables[i] for i in read], [variables[i] for i in write]
            with turn:  # only so that the order is known
                order.append(step)
                push(job, *sets, priority=rng.randrange(-2, 3))

    values, seen = [0] * count, {}
    threads = [threading.Thread(target=pusher, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    engine.wait_for_all()

    expected_values, expected_seen = [0] * count, {}
    for step in order:
        apply(expected_values, expected_seen, *step)
    assert len(seen) == 100_000
    assert (values, seen) == (expected_values, expected_seen)


def test_unsynchronised_pushers_lose_no_update():
    variables, totals = [engine.new_variable() for _ in range(2)], [0]

    def add():
        total = totals[0]
        threading.Event().wait(0)
        totals[0] = total + 1

    def pusher(step):
        for _ in range(500):
            engine.push(add, write=variables[::step])

    threads = [threading.Thread(target=pusher, args=(step,)) for step in (1, -1, 1, -1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    engine.wait_for_var(variables[0])
    assert totals == [2000]


def test_readers_run_together_between_writers():
    variable, together, log = engine.new_variable(), threading.Barrier(16, timeout=PATIENCE), []
    engine.push(lambda: log.append("first"), write=[variable])
    for _ in range(16):
        engine.push(lambda: (together.wait(), log.append("read")), read=[variable])
    engine.push(lambda: log.append("last"), read=[variable], write=[variable, variable])
    engine.wait_for_var(variable)
    assert log == ["first", *["read"] * 16, "last"]


def test_priority_decides_among_those_that_are_free_to_run(monkeypatch):
    monkeypatch.setattr(workers, "MOST_RUNNING", 1)
    variable, go, log = engine.new_variable(), threading.Event(), []
    engine.push(go.wait, write=[variable])
    for priority, prop in [(0, "normal"), (5, "normal"), (-9, "prioritized"), (0, "copy")]:
        job = functools.partial(log.append, (priority, prop))
        engine.push(job, read=[variable], priority=priority, prop=prop)
    go.set()
    engine.wait_for_all()
    assert log == [(-9, "prioritized"), (5, "normal"), (0, "copy"), (0, "normal")]


def test_an_async_function_keeps_its_variables_until_its_callback():
    variable, log, given = engine.new_variable(), [], threading.Event()
    engine.push_async(lambda done: (log.append(done), given.set()), write=[variable])
    engine.push(lambda: log.append("second"), write=[variable])
    given.wait(PATIENCE)
    done = log.pop()
    log.append("first")
    done()
    engine.wait_for_var(variable)
    assert log == ["first", "second"]
    with pytest.raises(ophost.ContractError, match="after the work had ended"):
        done()


def test_a_coroutine_function_is_run_to_its_end():
    log = []

    async def job():
        await asyncio.sleep(0)
        log.append("done")

    engine.push(job)
    nd.waitall()
    assert log == ["done"]


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda done: done(KeyError("boom")), KeyError),
        (lambda done: fail(), KeyError),
        (lambda done: done("text"), ophost.ContractError),
        (lambda done: None, ophost.ContractError),
    ],
)
def test_an_async_function_fails_in_any_way(function, kind):
    variable = engine.new_variable()
    engine.push_async(function, write=[variable])
    with pytest.raises(kind):
        engine.wait_for_var(variable)


def test_a_failure_reaches_the_waiter_with_its_origin_and_skips_dependants():
    a, b, other, log = *(engine.new_variable() for _ in range(3)), []
    engine.push(fail, write=[a])
    engine.push(lambda: log.append("dependant"), read=[a], write=[b])
    engine.push(lambda: log.append("independent"), write=[other])
    with pytest.raises(KeyError, match="boom") as caught:
        engine.wait_for_var(b)
    assert caught.traceback[-1].name == "fail"
    assert f"queued at {__file__}:" in caught.value.__notes__[0]
    engine.wait_for_var(other)
    engine.push(lambda: log.append("afterwards"), read=[a], write=[b])
    engine.wait_for_all()
    assert log == ["independent", "afterwards"]


def test_waitall_raises_a_failure_once_and_names_the_others():
    variable = engine.new_variable()
    engine.push(fail, read=[variable])
    engine.push(lambda: 1 / 0, write=[variable])
    with pytest.raises(KeyError) as caught:
        nd.waitall()
    assert "ZeroDivisionError" in caught.value.__notes__[-1]
    nd.waitall()


def test_a_deleted_variable_is_cleaned_up_after_its_users_and_then_refused():
    variable, log = engine.new_variable(), []
    engine.push(lambda: (log.append("used"), fail()), write=[variable])
    engine.delete_variable(variable, lambda: log.append("freed"))
    with pytest.raises(ophost.EngineError, match="deleted"):
        engine.push(print, read=[variable])
    with pytest.raises(KeyError):
        engine.wait_for_all()
    assert log == ["used", "freed"]


def test_nested_pushes_follow_their_parent_and_are_waited_for():
    variable, log = engine.new_variable(), []

    def job(depth):
        if depth < 2000:
            engine.push(functools.partial(job, depth + 1), write=[variable])
        log.append(depth)

    engine.push(functools.partial(job, 0), write=[variable])
    engine.wait_for_var(variable)
    assert log == [*range(2001)]


@pytest.mark.parametrize("wait", [engine.wait_for_var, lambda variable: nd.waitall()])
def test_a_function_can_wait_for_what_it_pushed_behind_its_own_dependants(wait):
    a, b, queued, log = engine.new_variable(), engine.new_variable(), threading.Event(), []

    def parent():
        queued.wait(PATIENCE)
        engine.push(lambda: log.append("child"), write=[b])
        wait(b)
        wait(a)
        log.append("parent")

    engine.push(parent, write=[a])
    engine.push(lambda: log.append("dependant"), read=[a], write=[b])
    queued.set()
    engine.wait_for_all()
    assert log == ["child", "parent", "dependant"]


def test_waits_inside_functions_need_no_free_thread(monkeypatch):
    monkeypatch.setattr(workers, "MOST_RUNNING", 1)
    log = []

    def job(depth):
        if depth < 20:
            variable = engine.new_variable()
            engine.push(functools.partial(job, depth + 1), write=[variable])
            engine.wait_for_var(variable)
        log.append(depth)

    engine.push(functools.partial(job, 0))
    engine.wait_for_all()
    assert log == [*range(20, -1, -1)]


def test_functions_that_all_wait_for_everything_end_in_order():
    together, log = threading.Barrier(8, timeout=PATIENCE), []
    for number in range(8):
        engine.push(lambda number=number: (together.wait(), nd.waitall(), log.append(number)))
    nd.waitall()
    assert log == [*range(8)]


def test_a_function_catches_the_failure_of_what_it_pushed():
    variable, log = engine.new_variable(), []

    def parent():
        engine.push(fail, write=[variable])
        try:
            engine.wait_for_var(variable)
        except KeyError:
            log.append("caught")

    engine.push(parent, write=[variable])
    engine.wait_for_all()
    assert log == ["caught"]


def test_a_function_sees_its_pushers_host_but_is_not_recorded(host):
    seen = []
    with ophost.autograd.record():
        engine.push(lambda: seen.extend([ophost.current_host(), ophost.autograd.is_recording()]))
    nd.waitall()
    assert seen == [host, False]


def test_nothing_is_kept_of_finished_work():
    array, variable = nd.zeros(3), engine.new_variable()
    alive = weakref.ref(array)
    engine.push(array.asnumpy, read=[array], write=[variable])
    engine.wait_for_var(variable)
    del array
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda: engine.push(3), ophost.InputError),
        (lambda: engine.push(print, read=[[1.0]]), ophost.InputError),
        (lambda: engine.push(print, write=None), ophost.InputError),
        (lambda: engine.push(print, prop="urgent"), ophost.ParameterError),
        (lambda: engine.push(print, priority="high"), ophost.ParameterError),
        (lambda: engine.wait_for_var("x"), ophost.InputError),
        (lambda: engine.delete_variable(nd.zeros(1)), ophost.InputError),
    ],
)
def test_bad_arguments_are_refused_by_the_call(call, kind):
    with pytest.raises(kind):
        call()


def test_the_bulk_size_is_accepted():
    before = engine.set_bulk_size(5)
    with engine.bulk(10):
        assert engine.set_bulk_size(10) == 10
    assert engine.set_bulk_size(before) == 5
