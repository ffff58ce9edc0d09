"""Tensors as NumPy arrays and back, in the same memory."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy
from torch.utils.dlpack import from_dlpack

from ophost import Array, DeviceError, DType, DTypeError
from ophost.bridge import Prepared, Recipe
from ophost_torch import devices

_NAMES = "float32 float64 float16 uint8 int32 int8 int64 bool int16 uint16 uint32 uint64"
NUMPY_DTYPES: dict[torch.dtype, DType] = {getattr(torch, n): np.dtype(n) for n in _NAMES.split()}
TORCH_DTYPES = {dtype: own for own, dtype in NUMPY_DTYPES.items()}
# Stands for an extent that a tracer will know only from the values. It divides in many ways.
_SOME_EXTENT = 840


def as_arrays(tensors: Iterable[Tensor]) -> list[Array]:
    arrays = []
    for tensor in tensors:  # a comprehension would cost a function call
        try:
            arrays.append(tensor.numpy())
        except (RuntimeError, TypeError):  # it needs a gradient, is negated, or is on a device
            is_cpu = devices.context_of(tensor).is_cpu
            arrays.append(tensor.numpy(force=True) if is_cpu else devices.shared(tensor))
    return arrays


def as_tensor(array: Array) -> Tensor:
    try:
        return from_numpy(array)
    except ValueError:  # NumPy calls a reversed axis of length one contiguous
        return from_numpy(array.copy())
    except TypeError:  # it is on a device
        return from_dlpack(array)


def check_supported(name: str, tensor: Tensor) -> None:
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise DeviceError(f"{name}: an input is on {tensor.device}, not the CPU or CUDA.")
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise DTypeError(f"{name}: an input is {kind}, but should be an ordinary dense tensor")
    if tensor.dtype not in NUMPY_DTYPES and tensor.dtype is not torch.bfloat16:
        raise DTypeError(
            f"{name}: an input is {tensor.dtype}, but should be one of "
            f"bfloat16, {', '.join(_NAMES.split())}"
        )


def prepare(recipe: Recipe, layout: Iterable[tuple[Any, torch.dtype]]) -> Prepared:
    """The recipe for these shapes and dtypes. A symbolic extent counts as an example of it."""
    return recipe.prepare(
        tuple((tuple(map(_example, shape)), NUMPY_DTYPES[dtype]) for shape, dtype in layout)
    )


def layout_of(tensors: Iterable[Tensor]) -> list[tuple[Any, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _example(extent: Any) -> int:
    if isinstance(extent, torch.SymInt):
        extent = extent.node.hint
    return _SOME_EXTENT if extent is None else int(extent)


def new_seed() -> Tensor:
    """A seed from PyTorch's generator, so that `torch.manual_seed` governs operators too."""
    return torch.randint(2**62, (), device="cpu")
