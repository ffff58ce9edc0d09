"""The KVStore that the plugin declares."""

from ophost import kv
from ophost_mpi.startup import started_job


class DistSync(kv.KVStore):
    """Sums each push over the processes that `mpiexec` started."""

    def __init__(self, name: str = "dist_sync") -> None:
        super().__init__(name, started_job())
