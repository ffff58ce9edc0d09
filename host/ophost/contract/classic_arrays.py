"""The special arrays that a `CustomOp` is handed."""

from typing import Any, NoReturn

import numpy as np

from ophost.array.ndarray import NDArray, copy_of
from ophost.array.spec import Spec, spec_of
from ophost.array.storage import Storage
from ophost.contract.inference import PartialShape, fits
from ophost.errors import ContractError
from ophost.runtime.context import Context
from ophost.runtime.dtypes import DType


class Undeclared(NDArray):
    """Stands in for an array that backward did not declare. Only its shape and dtype are known."""

    __slots__ = ("_complaint",)

    def __init__(self, spec: Spec, complaint: str) -> None:
        self._spec, self._complaint, self._storage, self._entry = spec, complaint, Storage(), None

    @property
    def _data(self) -> NoReturn:  # type: ignore[override]
        raise ContractError(self._complaint)

    def __repr__(self) -> str:
        return f"<undeclared NDArray of shape {self.shape}>"


class Unsized(NDArray):
    """An output whose shape depends on the values. It is empty until one is assigned whole."""

    __slots__ = ("_name", "_pattern")

    def __init__(self, name: str, pattern: PartialShape, dtype: DType, ctx: Context) -> None:
        spec = spec_of(tuple(extent or 0 for extent in pattern or (0,)), dtype, ctx)
        super().__init__(spec.zeros(), spec, Storage())
        self._name, self._pattern = name, pattern

    def _assign(self, value: Any, index: Any = ...) -> None:
        if index is not ...:
            super()._assign(value, index)
            return
        source = value._data if isinstance(value, NDArray) else np.asarray(value)
        sized = copy_of(source, self.context, self._spec.dtype)
        if not fits(sized.shape, self._pattern):
            raise ContractError(
                f"{self._name} should be {self._pattern}, as infer_shape says, "
                f"but was assigned {sized.shape}"
            )
        self._data, self._spec = sized._data, sized._spec
