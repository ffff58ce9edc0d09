"""A function of an existing shared library, called as a kernel."""

import functools
import math
import operator
import os
from collections.abc import Collection, Container
from typing import Any

import numpy as np

from ophost.errors import ContractError, PluginError
from ophost.runtime.ccall import CheckedCall, Loaded, Pointer
from ophost.runtime.cloader import Library
from ophost.runtime.cprototype import parse_prototype


class CFunction(CheckedCall):
    """Wrap a function of a shared library, given its path or file name and its C prototype.

    A pointer or array parameter takes a NumPy array of that element type, which is contiguous,
    aligned and, unless `const`, writable. If it is `restrict`, it overlaps no other array, unless
    both are `const`. If it has bounds, as in `float x[n]`, it has at least so many elements.
    Nothing is loaded before the first call, and a call releases the GIL.

    status: whether any result but 0 is a failure. By default that holds of an `int`.
    success: instead, the results that are no failure, which are then returned.
    nullable: the names of the pointers that may be None.

    >>> import ctypes.util
    >>> frexp = CFunction(ctypes.util.find_library("m"), "double frexp(double x, int exponent[1])")
    >>> exponent = np.empty(1, np.int32)
    >>> frexp(24.0, exponent), exponent.tolist()
    (0.75, [5])
    """

    def __init__(
        self,
        library: str | os.PathLike[str] | None,
        prototype: str,
        *,
        status: bool | None = None,
        success: Container[int] | None = None,
        nullable: Collection[str] = (),
    ) -> None:
        self._prototype = parse_prototype(prototype)
        super().__init__(self._prototype.name)
        if library is None:
            raise PluginError(f"the library of {self._name} is None: it was not found")
        self._path, self._status, self._success = os.fspath(library), status, success
        self._names = [parameter.name for parameter in self._prototype.parameters]
        self._nullable = {nullable} if isinstance(nullable, str) else set(nullable)
        if unknown := self._nullable - set(self._names):
            raise ContractError(f"nullable names {sorted(unknown)}, which {self._name} lacks")
        self._bounds = [self._factors(each.bounds) for each in self._prototype.parameters]

    def _factors(self, bounds: tuple[str, ...]) -> list[int | str]:
        """The numbers and parameters whose product is the least size of an array."""
        factors = [word.strip() for bound in bounds if bound for word in bound.split("*")]
        for word in factors:
            if not word.isdecimal() and word not in self._names:
                raise ContractError(
                    f"{self._name}: a bound should be a product of numbers and parameters, "
                    f"but has {word!r}"
                )
        return [int(word) if word.isdecimal() else word for word in factors]

    def _open(self) -> Library:
        import cffi

        ffi: Any = cffi.FFI()
        try:
            ffi.cdef(self._prototype.declarations)
        except (cffi.CDefError, cffi.FFIError) as error:
            raise ContractError(
                f"cannot read the prototype of {self._name}. Expand its macros, and put a typedef "
                f"before it for each of the library's own types: {error}"
            ) from None
        try:
            symbols = ffi.dlopen(self._path)
            getattr(symbols, self._name)
        except (OSError, AttributeError) as error:
            raise PluginError(f"cannot load {self._name} from {self._path}: {error}") from error
        texts = [parameter.text for parameter in self._prototype.parameters]
        return Library(ffi, ffi._backend.from_buffer, symbols, {self._name: texts})

    def _returns_status(self, result_type: Any) -> bool:
        if self._success is not None:
            return False  # `__call__` judges it
        return super()._returns_status(result_type) if self._status is None else self._status

    @functools.cached_property
    def _loaded(self) -> Loaded:
        return self._load()

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments) != len(self._names):
            raise ContractError(
                f"{self._name} takes {len(self._names)} arguments ({', '.join(self._names)}), "
                f"but got {len(arguments)}"
            )
        given = list(arguments)
        pointers = [Pointer(*fields) for fields in self._loaded.pointers]
        for pointer in pointers:
            value = given[pointer.position]
            if isinstance(value, bytes):  # a C string
                given[pointer.position] = np.frombuffer(value + b"\0", np.uint8)
            if fault := self._fault(pointer, pointers, given):
                raise self._refusal(self._loaded.library, pointer.position, fault)
        result = self.call(*given)
        if self._success is not None and result not in self._success:
            raise self._failure(result)
        return result

    def _fault(self, pointer: Pointer, pointers: list[Pointer], given: list[Any]) -> str | None:
        """What is wrong with an array, beyond what `call` looks for."""
        array, parameter = given[pointer.position], self._prototype.parameters[pointer.position]
        if array is None:
            return None if parameter.name in self._nullable else "it is None, but not `nullable`"
        if not isinstance(array, np.ndarray):
            return f"it is a {type(array).__name__}, not a NumPy array"
        if not array.flags.aligned or array.dtype.hasobject:
            return "it does not hold aligned numbers"
        if factors := self._bounds[pointer.position]:
            values = [f if isinstance(f, int) else given[self._names.index(f)] for f in factors]
            if not all(isinstance(value, int | np.integer) and value >= 0 for value in values):
                return f"its bounds should be whole numbers from 0 up, but are {values}"
            needed = math.prod(map(operator.index, values))
            found = array.nbytes if pointer.dtype is None else array.size
            if found < needed:
                return f"it has {found} elements, but needs {needed}"
        for other in pointers if parameter.is_restrict else ():
            neighbour = given[other.position]
            if other is pointer or not isinstance(neighbour, np.ndarray):
                continue
            if (pointer.is_written or other.is_written) and np.may_share_memory(array, neighbour):
                return f"it is `restrict`, but overlaps {self._names[other.position]}"
        return None
