"""Mixed calls from four threads, with forks: `python tests/soak/soak.py [CALLS] [SEED]`.

It fails on a wrong answer, a child that hangs, or memory that grows after the warm-up.
"""

import contextlib
import faulthandler
import gc
import os
import resource
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from traceback import print_exc

import numpy as np
from workloads import Workloads

import ophost

THREADS, ROUNDS, WARM_ROUNDS = 4, 10, 4
CHILD_SECONDS = 60
MOST_MIB_GAINED = 16


def work(loads, rng, calls):
    made = 0
    with loads.host:
        while made < calls:
            made += loads.mix[rng.integers(len(loads.mix))](rng)
    return made


def work_in_a_child(loads, rng):
    child = os.fork()
    if not child:
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(CHILD_SECONDS)
        try:
            for workload in dict.fromkeys(loads.mix):
                workload(rng)
        except BaseException:
            print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, "a forked child failed"


def live_objects():
    gc.collect()
    return len(gc.get_objects())


def peak_mib():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def soak(calls, seed):
    rng, made, forks, peaks, counts = np.random.default_rng(seed), 0, 0, [], []
    with ophost.Host() as host, ThreadPoolExecutor(THREADS) as pool:
        loads = Workloads(host, rng)
        for workload in dict.fromkeys(loads.mix):  # Python cannot fork in the middle of an import
            workload(rng)
        for _ in range(ROUNDS):
            share = calls / ROUNDS / THREADS
            running = [pool.submit(work, loads, each, share) for each in rng.spawn(THREADS)]
            while True:
                work_in_a_child(loads, rng.spawn(1)[0])
                forks += 1
                if not wait(running, timeout=3).not_done:
                    break
            made += sum(each.result() for each in running)
            counts.append(live_objects())
            peaks.append(peak_mib())
            print(f"{made} calls, {forks} forks: peak {peaks[-1]:.1f} MiB, {counts[-1]} objects")
        with contextlib.suppress(LookupError):  # the failures that nobody waited for
            ophost.nd.waitall()
    return peaks, counts


def main(calls=1_000_000, seed=0):
    warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
    sys.setswitchinterval(1e-3)
    peaks, counts = soak(calls, seed)
    assert peaks[-1] - peaks[WARM_ROUNDS - 1] < MOST_MIB_GAINED, "resident memory grows"
    if calls >= 500_000:  # or the caches are still filling. The count swings as they are emptied.
        assert max(counts) < 1.5 * max(counts[:WARM_ROUNDS]), "objects pile up"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
