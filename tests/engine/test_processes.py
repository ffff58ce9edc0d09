"""The engine at a fork, at Ctrl-C and at exit."""

import subprocess
import sys
import textwrap

_START = "import os, signal, sys, threading, time\nfrom ophost import engine, nd\n"


def run(code):
    command = [sys.executable, "-W", "ignore", "-c", _START + textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_importing_the_host_loads_no_engine():
    code = "import sys, ophost; print([m for m in sys.modules if 'engine' in m or m == 'asyncio'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_exit_finishes_the_queue_and_reports_what_nobody_saw():
    done = run("""
        import asyncio
        v, w = engine.new_variable(), engine.new_variable()
        engine.push(lambda: {}["seen"], write=[w])
        try:
            engine.wait_for_var(w)
        except KeyError:
            pass
        engine.push(lambda: asyncio.run(asyncio.to_thread(time.sleep, 0.1)), write=[v])
        engine.push(lambda: asyncio.run(asyncio.to_thread(int)), write=[v])
        engine.push(lambda: engine.push(lambda: print("nested")), write=[v])
        engine.push(lambda: {}["un" + "noticed"], write=[v])
    """)
    assert (done.returncode, done.stdout) == (0, "nested\n")
    assert "'unnoticed'" in done.stderr
    assert "queued at <string>:" in done.stderr
    assert "seen" not in done.stderr


def test_a_multiprocessing_child_finishes_its_queue():
    done = run("""
        import multiprocessing
        job = lambda: (time.sleep(0.1), print("finished"))
        child = multiprocessing.get_context("fork").Process(target=engine.push, args=[job])
        child.start()
        child.join()
    """)
    assert done.stdout == "finished\n"


def test_exit_gives_up_on_a_callback_that_never_comes():
    done = run("""
        import ophost.runtime.engine
        ophost.runtime.engine._EXIT_PATIENCE = 0.05
        kept = []
        engine.push_async(kept.append)
    """)
    assert done.returncode == 0
    assert "never called on_complete" in done.stderr


def test_ctrl_c_ends_a_wait_and_leaves_the_engine_working():
    done = run("""
        x, go = nd.zeros(1), threading.Event()
        main = threading.main_thread().ident

        def interrupt():
            while sys._current_frames()[main].f_code.co_name != "park":
                time.sleep(0.001)
            time.sleep(0.05)
            signal.pthread_kill(main, signal.SIGINT)
            go.wait()
            x[:] = 3

        engine.push(interrupt, write=[x])
        try:
            x.asnumpy()
        except KeyboardInterrupt:
            go.set()
        print(x.asscalar())
        go.clear()
        engine.push(interrupt, write=[x])
        nd.waitall()
    """)
    assert done.stdout == "3.0\n"
    assert done.returncode != 0
    assert done.stderr.strip().endswith("KeyboardInterrupt")


def test_ctrl_c_amid_pushes_leaves_no_variable_stuck():
    done = run("""
        v, w = engine.new_variable(), engine.new_variable()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for round in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0002 + round * 0.000003)
                for _ in range(2000):
                    engine.push(int, read=[v], write=[w])
                    engine.push(int, write=[v])
                    if round % 2:
                        engine.wait_for_var(v)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
        engine.push(lambda: print("alive"), write=[v, w])
        nd.waitall()
    """)
    assert (done.returncode, done.stdout) == (0, "alive\n")


def test_a_forked_child_has_finished_arrays_and_an_engine_of_its_own():
    done = run("""
        import ophost.runtime.engine
        ready, stuck, go = nd.zeros(1), nd.zeros(1), threading.Event()

        def in_child(function):
            sys.stdout.flush()
            if not os.fork():
                function()
                sys.exit()
            assert os.wait()[1] == 0

        def add_one():
            engine.push(lambda: ready.__iadd__(1), write=[ready])
            print(ready.asscalar())

        def read_stuck():
            try:
                stuck.asnumpy()
            except ophost.EngineError as error:
                print(error)
            nd.waitall()

        engine.push(lambda: (time.sleep(0.05), ready.__setitem__(0, 1)), write=[ready])
        in_child(add_one)
        ophost.runtime.engine._FORK_PATIENCE = 0
        engine.push(go.wait, write=[stuck])
        engine.push(lambda: print("once"), read=[stuck])
        in_child(read_stuck)
        go.set()
        nd.waitall()
        print(ready.asscalar(), stuck.asscalar())
    """)
    lost = "the process forked while this was still being written"
    assert done.stdout.splitlines() == ["2.0", lost, "once", "1.0 0.0"], done.stderr
