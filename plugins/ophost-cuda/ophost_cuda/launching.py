"""Start a kernel on CuPy's arrays and stream.

Every kernel strides over its work, so it is right for any grid, and has no other assumption about
the size of a block.
"""

from typing import Any

import cupy
from numba import cuda

THREADS = 256
_FEWEST_BLOCKS, _MOST_BLOCKS = 128, 1 << 20  # numba warns of a smaller grid; idle blocks just end


def launch(kernel: Any, count: int, *arguments: Any) -> None:
    """Queue a kernel that has `count` items of work. Its arrays are C-contiguous."""
    if count:
        start(kernel, min(max(-(-count // THREADS), _FEWEST_BLOCKS), _MOST_BLOCKS), arguments)


def start(kernel: Any, blocks: int, arguments: tuple[Any, ...]) -> None:
    handle = cupy.cuda.get_current_stream().ptr
    with cuda.gpus[cupy.cuda.Device().id]:
        # Left to itself, numba would wait for each array's stream, which is the kernel's own.
        views = [
            cuda.as_cuda_array(each, sync=False) if isinstance(each, cupy.ndarray) else each
            for each in arguments
        ]
        kernel[blocks, THREADS, cuda.external_stream(handle) if handle else 0](*views)
