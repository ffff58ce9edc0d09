"""ResNet-18 as a service meets it: beside a busy process, from many threads, and bound anew."""

import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import ophost
from rows import ROWS
from with_mx import bound_network
from worker import times

SECONDS, THREADS = 3, 8


def median_ms(run):
    return 1e3 * min(statistics.median(times(run, SECONDS / 3, 5)) for _ in range(3))


def served(run, threads):
    """Images a second, and the 99th percentile of a call's time in ms."""
    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        samples = np.concatenate([*pool.map(lambda _: times(run, SECONDS, 5), range(threads))])
    return len(samples) / (time.perf_counter() - start), 1e3 * np.percentile(samples, 99)


def main():
    with tempfile.TemporaryDirectory() as folder:
        executor = bound_network(ophost, ROWS["networks: ResNet-18"], Path(folder))
    image = executor.arg_dict["data"].copy()

    def run():
        return executor.forward(data=image)

    def bind_and_run():
        arguments = executor.arg_dict | {"data": image}
        return executor._symbol.bind(
            ophost.cpu(), arguments, aux_states=executor.aux_dict
        ).forward()

    quiet, anew = median_ms(run), median_ms(bind_and_run)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            crowded = 1e3 * statistics.mean(times(run, SECONDS, 5))
        finally:
            neighbour.kill()
    print(f"Quiet: {quiet:.2f} ms")
    print(f"Bound anew for each image: {anew:.2f} ms, {anew / quiet:.2f}x")
    print(f"Beside a process that holds a core: {crowded:.2f} ms, {crowded / quiet:.2f}x")
    for threads in (1, THREADS):
        rate, p99 = served(run, threads)
        print(f"{threads} calling: {rate:.1f} images a second, p99 {p99:.1f} ms")


if __name__ == "__main__":
    main()
