"""Every error that the host raises, and the way an error is tied to an operator."""

from collections.abc import Iterable


class OphostError(Exception):
    """The base of all of ophost's errors. Each also derives from a built-in exception."""

    operator: str | None = None


class ShapeError(OphostError, ValueError):
    """An array has a shape that the operation cannot take."""


class DTypeError(OphostError, TypeError):
    """An array has an element type that the operation cannot take."""


class ParameterError(OphostError, ValueError):
    """A parameter is unknown, missing or has a bad value."""


class InputError(OphostError, TypeError):
    """A call has too few, too many or the wrong kind of inputs."""


class DataError(OphostError, ValueError):
    """An array holds a value that the operation cannot take."""


class SparseFormatError(DataError):
    """A sparse array's shapes, pointers or indices do not fit together."""


class StorageFallbackWarning(UserWarning):
    """A sparse array was made dense, for an operator that has no kernel for it."""


class BoundsError(OphostError, IndexError):
    """An index is out of range."""


class ReadOnlyError(OphostError, ValueError):
    """Something tried to change an array or an operator that is read-only."""


class ContractError(OphostError, TypeError):
    """An operator's definition breaks the contract."""


class GradientError(OphostError, RuntimeError):
    """A gradient cannot be computed correctly."""


class EngineError(OphostError, RuntimeError):
    """Work cannot be queued, or was lost."""


class PluginError(OphostError, RuntimeError):
    """A plugin failed to load, or two plugins clash."""


class UnknownOperatorError(OphostError, AttributeError, LookupError):
    """No operator has this name."""


class DeviceError(OphostError, RuntimeError):
    """A device is unavailable, or one call mixes devices."""


class DeviceFallbackWarning(UserWarning):
    """An operator has no kernel for its arrays' device, so it runs on the CPU."""


class AllocationError(OphostError, MemoryError):
    """An array cannot fit in the device's memory."""


class FileFormatError(OphostError, ValueError):
    """A file is not what it should be: truncated, foreign or inconsistent."""


class UnsupportedImportError(OphostError, ImportError):
    """An import of a part of MXNet that ophost does not offer."""


class UnsupportedError(OphostError, NotImplementedError, AttributeError):
    """A part of MXNet that ophost does not offer."""


def note_queued(error: BaseException, line: str) -> None:
    """Say where the work that failed was queued. The operators that wait for it are not blamed."""
    if not was_queued(error):
        error.add_note(f"queued at {line}")
        vars(error)["_was_queued"] = True


def was_queued(error: BaseException) -> bool:
    return "_was_queued" in vars(error)


def blame(error: BaseException, operator: str, step: str) -> None:
    """Name the operator in an error on its way out. The type and traceback stay as they are."""
    if was_queued(error):
        return
    if isinstance(error, OphostError) and error.operator is None:
        error.operator = operator
        error.args = (f"{operator}: {error}",)
    else:
        error.add_note(f"raised in {step} of operator {operator!r}")


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the known names close to a misspelt one."""
    import difflib  # on demand, to keep `import ophost` quick

    by_lowercase = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lowercase)
    return f" Did you mean {' or '.join(repr(by_lowercase[c]) for c in close)}?" if close else ""
