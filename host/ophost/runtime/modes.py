"""Whether this thread is recording, and whether it is training."""

import threading


class Modes:
    __slots__ = ("recording", "training")

    def __init__(self) -> None:
        self.recording = False
        self.training = False


class _PerThread(threading.local):
    # One object for both modes, as each look-up in a thread-local is slow.
    def __init__(self) -> None:
        self.modes = Modes()


this_thread = _PerThread()


class ModeScope:
    """Sets the modes inside a `with` block. `None` leaves one as it is."""

    __slots__ = ("_outer", "_recording", "_training")

    def __init__(self, recording: bool | None, training: bool | None) -> None:
        self._recording, self._training = recording, training
        self._outer: list[tuple[Modes, bool, bool]] = []

    def __enter__(self) -> None:
        modes = this_thread.modes
        self._outer.append((modes, modes.recording, modes.training))
        if self._recording is not None:
            modes.recording = self._recording
        if self._training is not None:
            modes.training = bool(self._training)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        modes, recording, training = self._outer.pop()
        modes.recording, modes.training = recording, training
