"""Replace a file all at once, so that a save which fails or is killed leaves the old one whole."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    try:
        mode = os.stat(path).st_mode
    except OSError:  # if the cause is not that the file is new, writing will meet it again
        mode = None
    if mode is not None and not stat.S_ISREG(mode):
        # A pipe or a device has no contents to keep, and must not be replaced by a file.
        with open(path, "wb") as file:
            yield file
        return
    target = os.path.realpath(path)  # through a link, not in its place
    draft = os.path.join(os.path.dirname(target), f".{os.urandom(6).hex()}.partial")
    try:
        if mode is not None and not os.access(target, os.W_OK):  # a rename would not heed that
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        with open(draft, "xb") as file:
            if mode is not None:
                # First, so that private data is never readable.
                os.fchmod(file.fileno(), stat.S_IMODE(mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException as error:
        with contextlib.suppress(OSError):  # it may never have been made
            os.unlink(draft)
        if isinstance(error, OSError) and error.errno and error.filename in (None, draft):
            error.filename = os.fspath(path)
        raise
