"""CUDA tensors cross through DLPack with no copy, and are worked on in the caller's stream."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ophost import Context, DeviceError, cpu
from ophost.bridge import Prepared


def context_of(tensor: Tensor) -> Context:
    return Context("gpu", tensor.device.index) if tensor.is_cuda else cpu()


def current_stream(ctx: Context) -> int:
    return int(torch.cuda.current_stream(ctx.device_id).cuda_stream)


def shared(tensor: Tensor) -> Any:
    """The tensor's memory, as `Prepared` takes it on a device."""
    return context_of(tensor).device.share(tensor.detach().resolve_neg())


@contextlib.contextmanager
def placed(prepared: Prepared, tensors: Sequence[Tensor]) -> Iterator[Prepared]:
    """The operator on the tensors' device. Inside the block its work joins PyTorch's stream."""
    ctx, *others = {context_of(tensor) for tensor in tensors} or {cpu()}
    if others:
        listed = " and ".join(sorted({str(tensor.device) for tensor in tensors}))
        raise DeviceError(f"{prepared.name}: the inputs are on {listed}. Move them with to().")
    if ctx.is_cpu:
        yield prepared
        return
    with ctx.device.active(), ctx.device.on_stream(current_stream(ctx)):
        yield prepared if prepared.ctx is ctx else prepared.on(ctx)
