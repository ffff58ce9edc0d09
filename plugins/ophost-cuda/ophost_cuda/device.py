"""The device: CuPy's memory, streams and array namespace."""

from typing import Any

import cupy

from ophost import Array, CustomOpProp, DeviceBackend, DeviceError, Elementwise, Kernel

_ELEMENTWISE = Kernel("elementwise", "ophost_cuda.elementwise:GpuElementwise", device="gpu")


class _ForeignStream:
    """Gives a bare handle the CUDA stream protocol."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle  # the protocol's version comes first


class CudaDevice(DeviceBackend):
    """One GPU. Work is queued on CuPy's current stream, which is the default one unless changed."""

    xp = cupy
    dlpack_type = 2

    @classmethod
    def count(cls) -> int:
        try:
            return int(cupy.cuda.runtime.getDeviceCount())
        except RuntimeError as error:
            raise DeviceError(
                f"ophost-cuda is installed, but CUDA finds no GPU ({error}). Use cpu()."
            ) from None

    def kernel_for(self, prop: CustomOpProp) -> Kernel | None:
        return _ELEMENTWISE if isinstance(prop, Elementwise) else None

    def active(self) -> Any:
        return cupy.cuda.Device(self.device_id)

    def on_stream(self, handle: int) -> Any:
        stream = cupy.cuda.Stream
        return stream.from_external(_ForeignStream(handle)) if handle else stream.null

    def upload(self, values: Array) -> Any:
        return cupy.asarray(values, blocking=True)

    def download(self, array: Any) -> Any:
        return cupy.asnumpy(array)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def synchronize(self) -> None:
        self.active().synchronize()

    def random_stream(self, seed: int) -> Any:
        # Of CuPy's generators, this one's states are the quickest to set up.
        return cupy.random.Generator(cupy.random.Philox4x3210(seed))

    def memory(self, reset_peak: bool) -> tuple[int, int, int]:
        """CuPy keeps no peak. Its pool's whole size, which only `release` lowers, bounds it."""
        pool = cupy.get_default_memory_pool()
        with self.active():
            return pool.used_bytes(), pool.free_bytes(), pool.total_bytes()

    def release(self) -> None:
        with self.active():
            cupy.get_default_memory_pool().free_all_blocks()
