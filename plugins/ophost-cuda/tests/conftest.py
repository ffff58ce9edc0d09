import os

import pytest

# numba reads this as it is imported, so one process cannot both simulate and use a GPU.
ON_HARDWARE = bool(os.environ.get("OPHOST_TEST_GPU"))
os.environ["NUMBA_ENABLE_CUDASIM"] = "0" if ON_HARDWARE else "1"
collect_ignore = ["test_without_gpu.py" if ON_HARDWARE else "test_on_hardware.py"]


def _simulate(kernel, blocks, arguments):
    from stand_in import opened

    # Each simulated thread is one of Python's. Kernels stride over their work, so few will do.
    kernel[2, 3](*opened(arguments))


@pytest.fixture(autouse=True)
def host(monkeypatch):
    import stand_in

    import ophost

    if ON_HARDWARE:
        ophost.nd.zeros(1, ophost.gpu())  # fails, with the reason, if there is no GPU
    else:
        monkeypatch.setattr("ophost_cuda.launching.start", _simulate)
    with ophost.Host() if ON_HARDWARE else stand_in.new_host() as host:
        yield host
