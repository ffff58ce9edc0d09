"""Call a C function with NumPy arrays that are first checked against its prototype."""

import os
import re
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from ophost.errors import ContractError, DataError, OphostError
from ophost.runtime.cloader import Library
from ophost.runtime.dtypes import DType

#: The instruction set that was asked for, if any.
forced_variant: ContextVar[str | None] = ContextVar(
    "variant", default=os.environ.get("OPHOST_ISA") or None
)

_NOT_INTEGERS: dict[str, DType] = {
    "float": np.dtype("float32"),
    "double": np.dtype("float64"),
    "long double": np.dtype(np.longdouble),
    "_cffi_float_complex_t": np.dtype("complex64"),
    "_cffi_double_complex_t": np.dtype("complex128"),
    "_Bool": np.dtype("bool"),
    "char": np.dtype("uint8"),
}


class Pointer(NamedTuple):
    position: int
    dtype: DType | None  # None for `void *`
    ctype: Any
    is_written: bool


class Loaded(NamedTuple):
    function: Any
    pointers: list[tuple[Any, ...]]  # each `Pointer` as a plain tuple, which unpacks faster
    returns_status: bool
    library: Library


def _pointer(ffi: Any, position: int, ctype: Any, text: str) -> Pointer:
    element = ctype.item if ctype.kind == "pointer" else ctype
    # Before the name of a pointer's typedef, `const` says nothing of the elements.
    is_written = not re.search(r"\bconst\b.*\*", text)
    if element.kind == "void":
        return Pointer(position, None, ffi.typeof("char[]"), is_written)
    if element.kind not in ("primitive", "enum"):
        raise ContractError(
            f"`{text}` does not point to numbers. Declare memory as `void *`, and an opaque "
            "handle or a callback as `uintptr_t`."
        )
    dtype = _NOT_INTEGERS.get(element.cname)
    if dtype is None:
        dtype = np.dtype(f"{'i' if int(ffi.cast(element, -1)) < 0 else 'u'}{ffi.sizeof(element)}")
    return Pointer(position, dtype, ffi.typeof(ffi.getctype(element, "[]")), is_written)


class CheckedCall:
    """Passes arrays as pointers, having checked their dtype, contiguity and writability."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._variants: dict[str | None, tuple[Any, ...]] = {}

    def _open(self) -> Library:
        raise NotImplementedError

    def _returns_status(self, result_type: Any) -> bool:
        return bool(result_type.cname == "int")

    def _failure(self, status: int) -> OphostError:
        return DataError(f"{self._name} failed with status {status}")

    def _load(self) -> Loaded:
        library = self._open()
        ffi, function = library.ffi, getattr(library.symbols, self._name)
        kind, texts = ffi.typeof(function), library.parameters[self._name]
        pointers = [
            tuple(_pointer(ffi, position, ctype, texts[position]))
            for position, ctype in enumerate(kind.args)
            if ctype.kind in ("pointer", "function")
        ]
        loaded = Loaded(function, pointers, self._returns_status(kind.result), library)
        self._variants[forced_variant.get()] = tuple(loaded)
        return loaded

    def call(self, *arguments: Any) -> Any:
        function, pointers, returns_status, library = (
            self._variants.get(forced_variant.get()) or self._load()
        )
        passed, from_buffer = [*arguments], library.from_buffer
        try:
            for position, dtype, ctype, written in pointers:
                array = arguments[position]
                if array is None:
                    passed[position] = library.ffi.NULL
                elif array.dtype is dtype or dtype is None or array.dtype == dtype:
                    passed[position] = from_buffer(ctype, array, written)
                else:
                    raise TypeError(f"its dtype is {array.dtype}, not {dtype}")
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise self._refusal(library, position, error) from None
        try:
            result = function(*passed)
        except (TypeError, OverflowError) as error:
            declared = ", ".join(library.parameters[self._name])
            raise ContractError(f"{self._name}({declared}) cannot take these: {error}") from None
        if not returns_status:
            return result
        if result:
            raise self._failure(result)
        return None

    def _refusal(self, library: Library, position: int, cause: object) -> ContractError:
        declared = library.parameters[self._name][position]
        return ContractError(f"{self._name} cannot take this array as `{declared}`: {cause}")
