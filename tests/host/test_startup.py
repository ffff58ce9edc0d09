"""What is imported, and when: by `import ophost`, a manifest, and the first kernel."""

import pickle
import textwrap

import pytest

import ophost
from support import run_python

# Beyond NumPy's own. Packages stand for all of their modules.
ALLOWED = {
    *"array autograd base compat contract dispatch errors namespace nd operator".split(),  # noqa: SIM905
    *"operator_table random registry sampling version".split(),  # noqa: SIM905
    *(f"runtime.{name}" for name in ("context", "dtypes", "locks", "memory", "modes", "streams")),
}
ALLOWED_STANDARD = {"copy", "dataclasses", "heapq", "pkgutil", "threading", "zlib"}


def test_import_ophost_brings_only_what_an_eager_call_needs():
    code = """
        import sys, numpy, inspect, pathlib, weakref, contextvars, struct, importlib.util
        before = set(sys.modules)
        import ophost
        print(*sys.modules.keys() - before)
    """
    new = set(run_python(code).split()) - {"ophost", "ophost.runtime"}
    ours = {name.removeprefix("ophost.") for name in new if name.startswith("ophost.")}
    assert {name for name in ours if not {name, name.partition(".")[0]} & ALLOWED} == set()
    others = {name.partition(".")[0] for name in new if not name.startswith("_")}
    assert others - {"ophost", "numpy"} <= ALLOWED_STANDARD


def test_threads_that_import_at_once_all_get_every_public_name():
    code = """
        import threading, ophost
        from concurrent.futures import ThreadPoolExecutor
        assert set(ophost.__all__) <= set(dir(ophost))
        names = [*ophost._ON_DEMAND, *ophost.__all__]
        gate = threading.Barrier(len(names))
        def fetch(name):
            gate.wait()
            return getattr(ophost, name)
        with ThreadPoolExecutor(len(names)) as pool:
            found = list(pool.map(fetch, names))
        print(all(each is getattr(ophost, name) for name, each in zip(names, found)))
    """
    assert run_python(code) == "True"


@pytest.mark.parametrize(
    "making",
    [
        f"pickle.loads({pickle.dumps(ophost.sym.var('x'))!r})",
        "ophost.Host().sym.var('x')",
        "ophost.alias_mxnet() or importlib.import_module('mxnet.symbol').var('x')",
    ],
    ids=["unpickled", "from a host", "from mxnet"],
)
def test_a_process_s_first_symbol_has_its_arithmetic(making):
    code = f"import importlib, pickle, ophost; print(({making} + 1).sum().list_arguments())"
    assert run_python(code) == "['x']"


class TestManifest:
    OPERATOR = """
import ophost
@ophost.register({name!r}, aliases=[{name!r} + "_too"])
class Add(ophost.ArrayOp):
    def forward(self, data):
        return data + {amount}
"""

    @pytest.fixture
    def package(self, tmp_path):
        package = tmp_path / "acme"
        (package / "deep").mkdir(parents=True)
        hook = "import ophost\nophost_operators = ophost.Manifest(__name__).operators\n"
        (package / "__init__.py").write_text(hook)
        (package / "one.py").write_text(self.OPERATOR.format(name="one", amount=1))
        (package / "deep" / "two.py").write_text(self.OPERATOR.format(name="two", amount=2))
        self.run(package, "m = ophost.Manifest('acme'); m.path.write_text(m.text())")
        return package

    def run(self, package, code):
        head = "import sys, ophost, acme; host = ophost.Host(plugins=[acme]).__enter__()\n"
        return run_python(head + textwrap.dedent(code), cwd=package.parent)

    def test_a_call_imports_its_own_module_alone(self, package):
        code = """
            print(host.operators(), "acme.deep.two" in sys.modules)
            print(ophost.nd.two_too(ophost.nd.ones(1)).asscalar(), "acme.one" in sys.modules)
        """
        assert self.run(package, code) == "['one', 'one_too', 'two', 'two_too'] False\n3.0 False"

    def test_a_stale_one_hides_nothing(self, package):
        (package / "one.py").write_text(self.OPERATOR.format(name="uno", amount=1))
        (package / "deep" / "two.py").unlink()
        (package / "new.py").write_text(self.OPERATOR.format(name="new", amount=3))
        assert self.run(package, "print(*host.operators())") == "new new_too uno uno_too"

    def test_importing_a_module_by_hand_leaves_the_program_s_namesake(self, package):
        code = """
            @ophost.register("one")
            class Mine(ophost.ArrayOp):
                def forward(self, data):
                    return data + 10
            import acme.one
            x = ophost.nd.zeros(1)
            print(ophost.nd.Custom(x, op_type="one").asscalar(), ophost.nd.one(x).asscalar())
        """
        assert self.run(package, code) == "10.0 1.0"


def test_a_module_that_lacks_the_declared_operator_is_named():
    host = ophost.Host(plugins=[])
    host.register("absent", "json")
    with pytest.raises(ophost.PluginError, match="'json' registers no operator 'absent'"):
        host.describe("absent")


def test_a_cached_kernel_runs_without_the_compiler_s_libraries(tmp_path):
    (tmp_path / "kernels.py").write_text(
        "import ophost\n"
        "@ophost.kernel\ndef doubled(x):\n    return x[0] * 2\n"
        "@ophost.kernel\ndef hashed(text):\n    return hash(text)\n"
    )
    code = """
        import sys, numpy, kernels
        assert kernels.doubled(numpy.ones(1)) == 2
        print({"scipy.linalg", "numba.np.linalg", "pycparser"} & sys.modules.keys() == set())
        assert kernels.hashed("some text") == hash("some text")  # whose key numba must define
        print(len(kernels.hashed.dispatcher.stats.cache_hits))
    """
    runs = [run_python(code, cwd=tmp_path, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert runs == ["False\n0", "True\n1"]
