"""The ranks of `MPI_COMM_WORLD` as a job, which checks that they all do the same.

Each exchange is announced on one communicator, in the order of the program and whichever thread
will carry it out. So ranks that part ways find out at once, even if one then waits for gradients
and the other for batch statistics.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
from mpi4py import MPI

from ophost import Array, engine
from ophost.collective import CollectiveError, Exchange, Job
from ophost_mpi.channel import Channel
from ophost_mpi.profiling import Relay

_DIGEST_BYTES, _TEXT_BYTES = 16, 496
_LEAVING = "the end of the script"


def _notice(purpose: str) -> Array:
    """A digest of the whole purpose, then as much of its text as there is room for."""
    text = purpose.encode(errors="replace")
    digest = hashlib.blake2b(text, digest_size=_DIGEST_BYTES).digest()
    if len(text) > _TEXT_BYTES:
        text = text[: _TEXT_BYTES - 3] + b"..."
    return np.frombuffer(digest + text.ljust(_TEXT_BYTES), np.uint8)


class _Exchange(Exchange):
    def __init__(self, job: "MPIJob", purpose: str, channel: Channel) -> None:
        self._channel, self._own = channel, _notice(purpose)
        self._notices = np.empty((job.size, len(self._own)), np.uint8)
        self._request = job.announcements.Iallgather(self._own, self._notices)

    def agree(self) -> None:
        """Wait for all ranks' announcements, and raise unless they are the same."""
        self._channel.wait(self._request)
        differing = np.flatnonzero((self._notices != self._notices[0]).any(axis=1))
        if len(differing):
            ranks = 0, int(differing[0])
            first, second = (f"rank {rank} is at {self._purpose_of(rank)}" for rank in ranks)
            raise CollectiveError(
                f"the ranks disagree: {first}, but {second}. All must make the same calls, in "
                "the same order, with the same keys and shapes."
            )

    def _purpose_of(self, rank: int) -> str:
        return self._notices[rank, _DIGEST_BYTES:].tobytes().decode(errors="replace").rstrip()

    def sum(self, arrays: Sequence[Array], totals: Sequence[Array]) -> None:
        self.agree()
        self._channel.sum(arrays, totals)

    def broadcast(self, array: Array) -> None:
        self.agree()
        self._channel.broadcast(array)

    def gather(self, array: Array) -> list[Array]:
        self.agree()
        return self._channel.gather(array)


class MPIJob(Job):
    def __init__(self) -> None:
        world = MPI.COMM_WORLD
        self.rank, self.size = world.rank, world.size
        self.announcements = world.Dup()
        #: The ranks that share this one's memory.
        self.machine = MPI.Intracomm(world.Split_type(MPI.COMM_TYPE_SHARED))
        self._channels = Channel(self.machine, False), Channel(self.machine, True)
        self._exchanges_begun = 0
        self._relay = Relay(lambda: self._exchanges_begun)

    def begin(self, purpose: str, background: bool = False) -> _Exchange:
        self._exchanges_begun += 1
        return _Exchange(self, purpose, self._channels[background])

    def leave(self) -> None:
        """Wait for all ranks to finish. One that expects more of this rank gets an error."""
        self.begin(_LEAVING).agree()
        engine.wait_for_all()
        self._relay.write_last_trace()
        self.begin(_LEAVING).agree()
        self._relay.close()
        for channel in self._channels:
            channel.close()
