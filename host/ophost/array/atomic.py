"""Replace a file all at once, so that a save which fails or is killed leaves the old one whole."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or a device has no contents to keep, and must not be replaced by a file.
        with open(path, "wb") as file:
            yield file
        return
    target = Path(os.path.realpath(path))  # through a link, not in its place
    draft = target.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        if target.exists() and not os.access(target, os.W_OK):  # which a rename would not heed
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        with open(draft, "xb") as file:
            if target.exists():
                # First, so that private data is never readable.
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException as error:
        with contextlib.suppress(OSError):  # it may never have been made
            draft.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(draft)):
            error.filename = os.fspath(path)
        raise
