"""Keep an array for a backward pass, and find out then if it has been overwritten."""

from ophost.array.ndarray import NDArray
from ophost.array.storage import Storage
from ophost.errors import GradientError

Guard = tuple[Storage, int, str]


def save(array: NDArray, name: str, guards: list[Guard]) -> NDArray:
    """`array` itself, now guarded; or a read-only copy, if it could be changed unseen."""
    storage = array._storage
    if storage.exposed:
        return array._copy()._read_only()
    storage.saved = True
    guards.append((storage, storage.version, name))
    return array


def check_intact(guards: list[Guard]) -> None:
    for storage, version, name in guards:
        if storage.version != version or (storage.lent and storage.changed_by_borrower()):
            raise GradientError(
                f"backward needs {name}, which was overwritten after forward. "
                "Change a copy() of it, or change it after backward."
            )
