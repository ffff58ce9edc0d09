"""A rank's beginning and end. However one rank ends, the others must not be left waiting."""

import atexit
import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

import ophost
from ophost import collective

if TYPE_CHECKING:
    from ophost_mpi.job import MPIJob

_LAUNCHED_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


@functools.cache
def started_job() -> collective.Job:
    """Start MPI and join the job, the first time."""
    with _watching_other_ranks():
        world = _start_mpi()
    launched = max(int(os.environ.get(name, 1)) for name in _LAUNCHED_SIZES)
    if launched > world.size:
        raise ophost.PluginError(
            f"mpiexec started {launched} ranks, but MPI sees {world.size}. Use the mpiexec that "
            "belongs to the MPI library which mpi4py loads."
        )
    if world.size == 1:
        return collective.Job()
    from ophost_mpi.job import MPIJob  # it imports mpi4py.MPI, which had to wait until now

    _end_job_on_error(world)
    job = MPIJob()
    atexit.register(_leave, job, os.getpid())
    _share_cores(job)
    collective.join(job)
    return job


def _start_mpi() -> Any:
    import mpi4py

    mpi4py.rc(initialize=False, finalize=True)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ophost.PluginError(
            "dist_sync found no MPI library. Load your cluster's, or run `pip install mpich`."
        ) from error
    if not MPI.Is_initialized():
        # mpi4py would hold the GIL while it waits for the other ranks, and none could watch them.
        level = ctypes.byref(ctypes.c_int())
        ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, MPI.THREAD_MULTIPLE, level)
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise ophost.PluginError("dist_sync needs MPI to be started with MPI_THREAD_MULTIPLE")
    return MPI.COMM_WORLD


@contextlib.contextmanager
def _watching_other_ranks() -> Iterator[None]:
    """MPICH's launcher overlooks a rank that ends before it starts MPI, and the rest would wait."""
    launchers = [each for each in psutil.Process().parents() if each.name() == "hydra_pmi_proxy"]
    has_started = threading.Event()

    def watch() -> None:
        expected, misses = int(os.environ.get("MPI_LOCALNRANKS", 1)), 0
        while misses < 3:  # not at the first, as the launcher may still be starting them
            if has_started.wait(0.5):
                return
            misses = misses + 1 if _living_children(launchers[0]) < expected else 0
        _report("another rank ended before it created its KVStore, so the job cannot start.")
        os._exit(1)

    if launchers:
        threading.Thread(target=watch, name="ophost-mpi-start", daemon=True).start()
    try:
        yield
    finally:
        has_started.set()


def _living_children(process: psutil.Process) -> int:
    count = 0
    for child in process.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            count += child.status() != psutil.STATUS_ZOMBIE
    return count


def _share_cores(job: "MPIJob") -> None:
    """Divide the cores among the ranks that may run on them, unless the user chose a number."""
    affinity = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))
    cores = set(affinity(0))
    sharers = sum(not cores.isdisjoint(others) for others in job.machine.allgather(cores))
    if not os.environ.get("OPHOST_NUM_THREADS") and ophost.get_num_threads() == len(cores):
        ophost.set_num_threads(max(len(cores) // sharers, 1))


def _end_job_on_error(world: Any) -> None:
    show, pid = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        show(kind, error, traceback)
        if os.getpid() == pid:
            _abort(world, f"{kind.__name__}: {error}")

    sys.excepthook = hook


def _leave(job: "MPIJob", pid: int) -> None:
    if os.getpid() != pid:  # a forked child
        return
    try:
        job.leave()
    except BaseException as error:
        _abort(job.announcements, f"{type(error).__name__}: {error}")


def _report(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # it may be closed
        sys.stdout.flush()
    os.write(2, f"ophost-mpi: {text}\n".encode(errors="replace"))


def _abort(world: Any, cause: str) -> NoReturn:
    try:
        _report(f"rank {world.rank} ends the job: {cause}")
        time.sleep(0.2)  # the launcher drops output that it has not yet passed on
    finally:
        world.Abort(1)
        os._exit(1)
