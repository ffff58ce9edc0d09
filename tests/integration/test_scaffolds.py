"""Each scaffold goes from `ophost new` to a call from NumPy, a graph, PyTorch and JAX.

This needs both bridges, and a package index for setuptools. `make test-all` runs it.
"""

import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

CALLS = """
import jax, numpy as np, ophost, ophost_jax, ophost_torch, torch
from ophost import nd, sym

rng = np.random.default_rng(0)
x, head = rng.normal(size=(2, 70, 300)).astype(np.float32)  # several of a kernel's tasks
scale = 1 + 2 * np.abs(x)
results = {}

array = nd.array(x)
array.attach_grad()
with ophost.autograd.record():
    y = nd.acme_soft(array, alpha=2)
y.backward(nd.array(head))
results["numpy"] = nd.acme_soft(x, alpha=2), array.grad.asnumpy()

graph = sym.acme_soft(sym.Variable("x"), alpha=2).simple_bind(ophost.cpu(), x=x.shape)
(y,) = graph.forward(is_train=True, x=x)
graph.backward(nd.array(head))
results["graph"] = y.asnumpy(), graph.grad_dict["x"].asnumpy()

tensor = torch.tensor(x, requires_grad=True)
y = ophost_torch.ops.acme_soft(tensor, alpha=2)
y.backward(torch.tensor(head))
results["torch"] = y.detach().numpy(), tensor.grad.numpy()

y, pull_back = jax.vjp(jax.jit(lambda x: ophost_jax.ops.acme_soft(x, alpha=2)), x)
results["jax"] = np.asarray(y), np.asarray(pull_back(head)[0])

for name, (y, gradient) in results.items():
    np.testing.assert_allclose(y, x / scale, rtol=1e-6, err_msg=name)
    np.testing.assert_allclose(gradient, head / scale**2, rtol=1e-6, err_msg=name)
    np.testing.assert_array_equal(gradient, results["numpy"][1], err_msg=name)
print(*results)
"""


@pytest.fixture
def python(tmp_path):
    """Runs a new environment's Python. It borrows this one's packages, and installs its own."""
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages()]
    (packages / "borrowed.pth").write_text("".join(lines))

    def run(*words, cwd=tmp_path):
        command = [home / "bin" / "python", *words]
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    return run


@pytest.mark.parametrize("kind", ["numpy", "numba", "c"])
def test_from_new_to_every_caller(python, tmp_path, kind):
    python("-m", "ophost", "new", "acme-soft", "--kind", kind)
    python("-m", "pip", "install", "./acme-soft")
    assert "3 passed" in python("-m", "pytest", cwd=tmp_path / "acme-soft")
    assert "1 passed, 0 failed" in python("-m", "ophost", "check", "acme-soft")
    assert python("-c", CALLS) == "numpy graph torch jax"


def test_an_editable_install_of_the_c_kind(python, tmp_path):
    python("-m", "ophost", "new", "acme-soft", "--kind", "c")
    python("-m", "pip", "install", "--editable", "./acme-soft")
    assert "3 passed" in python("-m", "pytest", cwd=tmp_path / "acme-soft")


def test_the_c_kind_builds_a_wheel_for_any_python_from_its_sdist(python, tmp_path):
    python("-m", "ophost", "new", "acme-soft", "--kind", "c")
    python("-m", "build", "--outdir", "dist", "acme-soft")
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    assert wheel.name.startswith(
        f"acme_soft-0.1.0-py3-none-{sys.platform.replace('darwin', 'mac')}"
    )
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {"acme_soft/acme_soft.c", "acme_soft/_acme_soft_baseline.abi3.so"} <= names
