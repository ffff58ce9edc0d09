"""Discovery, isolation, priorities and the Host API, on plugins installed in a scratch folder."""

import asyncio
import importlib
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ophost
from ophost import Host, Kernel, autograd, nd
from support import classic, gradient_of, listed, run_python, square_forward, variable

ADDER = """
import ophost

{decorator}
class Add(ophost.ArrayOp):
    "Adds a constant."
    def forward(self, data):
        return data + {amount}
    def backward(self, grad):
        return grad
"""


def adder(name, amount, options=""):
    return ADDER.format(decorator=f"@ophost.register({name!r}{options})", amount=amount)


def manifest(declaration):
    return f"import ophost\ndef ophost_operators():\n    return [ophost.Operator({declaration})]\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay out a distribution as pip would. Its entry point has the first module's name."""
    monkeypatch.syspath_prepend(tmp_path)
    before = set(sys.modules)

    def install(distribution, entry=None, **modules):
        for module, source in modules.items():
            path = tmp_path / f"{module.replace('__', '/', 1)}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(source))
        info = tmp_path / f"{distribution.replace('-', '_')}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1\n")
        first = next(iter(modules))
        (info / "entry_points.txt").write_text(f"[ophost]\n{entry or f'{first} = {first}'}\n")
        importlib.invalidate_caches()

    yield install
    for name in sorted(set(sys.modules) - before, reverse=True):
        if str(tmp_path) in repr(getattr(sys.modules[name], "__spec__", None)):
            del sys.modules[name]


def add(host, name):
    return host.nd.Custom(np.zeros(1), op_type=name).item()


def test_a_module_that_only_registers_serves_every_host(install, host):
    install("acme-ops", acme=adder("plus", 1, ", aliases=['more']"))
    assert [add(Host(), "plus"), add(Host(["acme"]), "more"), add(Host(["Acme_Ops"]), "plus")] == [
        1
    ] * 3
    assert "plus" not in Host(blocked=["acme-ops"]).operators()


def test_even_if_the_program_imported_it_first(install, host):
    entry = "acme = acme.plugin"
    install("acme-ops", entry, acme__plugin="import acme.ops", acme__ops=adder("plus", 1))
    importlib.import_module("acme.ops")
    assert add(host, "plus") == add(Host(), "plus") == 1
    assert host.describe("plus").provider == "acme-ops"


def test_a_blocked_plugin_is_never_imported(install):
    install("acme-ops", acme="raise SystemExit")
    assert Host(blocked=["acme"]).failures == Host(["ophost"]).failures == []


def test_with_the_built_ins_blocked_there_are_no_operators():
    with Host(plugins=["ophost"], blocked=["ophost"]) as bare:
        assert bare.operators() == [] and not hasattr(nd, "relu")
        assert listed(nd.arange(4).reshape(2, 2)[1]) == [2, 3]
        with pytest.raises(ophost.UnknownOperatorError):
            nd.ones(1) + 1
    assert hasattr(nd, "relu")


@pytest.mark.parametrize("by_hook", [True, False])
def test_a_heavy_plugin_is_imported_only_when_used(install, by_hook):
    heavy = ADDER.format(decorator="", amount=2)
    if by_hook:
        install("acme-ops", light=manifest("'plus', 'heavy:Add'"), heavy=heavy)
    else:
        install("acme-ops", "plus = heavy:Add", heavy=heavy)
    host = Host()
    assert "plus" in host.operators() and "heavy" not in sys.modules
    assert add(host, "plus") == 2


def test_a_plugin_may_call_operators_while_it_is_imported(install, host):
    install(
        "acme-ops",
        acme="from ophost import nd\nTWO = (nd.ones(1) + 1).asscalar()" + adder("plus", "TWO"),
    )
    importlib.import_module("acme")
    assert add(host, "plus") == add(Host(), "plus") == 2
    assert host.describe("plus").provider == "acme-ops"


@pytest.mark.parametrize(
    "fault, cause",
    [
        ("raise ImportError('undefined symbol: xyz')", "undefined symbol: xyz"),
        ("import sys; sys.exit(3)", "SystemExit"),
        ("OPHOST_API = 99", "version 99 of the plugin API"),
        ("def ophost_operator(): pass", "ophost_operator"),
        ("def ophost_operators(host): pass", "host"),
        ("def ophost_operators(): return ['plus']", "should give ophost.Operator"),
        ("def ophost_kernels(): 1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_broken_plugin_harms_no_other(install, fault, cause):
    install("a-ops", first=adder("one", 1))
    install("b-ops", second=adder("two", 2) + fault)
    install("c-ops", third=adder("three", 3))
    host = Host()
    assert (add(host, "one"), add(host, "three")) == (1, 3)
    assert [(f.plugin, f.distribution) for f in host.failures] == [("second", "b-ops")]
    with pytest.raises(ophost.OphostError, match=f"(?s)'b-ops'.*{cause}") as caught:
        add(host, "two")
    assert caught.value.__cause__ is host.failures[0].error


def test_a_deferred_import_that_fails_names_its_package(install):
    install("acme-ops", light=manifest("'plus', 'heavy:Add'"), heavy="import no_such_module")
    host = Host()
    with pytest.raises(ophost.PluginError, match=r"'acme-ops'.*no_such_module"):
        add(host, "plus")
    assert host.failures[0].distribution == "acme-ops"


def test_a_wanted_plugin_that_is_not_installed_is_a_failure():
    assert "not installed" in str(Host(["nowhere"]).failures[0])


def test_a_clash_is_raised_on_use_and_names_both(install):
    install("acme-ops", acme=adder("plus", 1))
    install("zeta-ops", zeta=adder("plus", 2))
    host = Host()
    assert "plus" in host.operators() and host.nd.relu(np.ones(1)) == 1
    with pytest.raises(ophost.PluginError, match="'acme-ops' and 'zeta-ops' both provide 'plus'"):
        add(host, "plus")
    assert (add(host, "acme:plus"), add(host, "zeta-ops:plus")) == (1, 2)


@pytest.mark.parametrize("winner, loser", [("acme", "zeta"), ("zeta", "acme")])
def test_priority_decides_whatever_the_order(install, winner, loser):
    install(winner, **{winner: adder("plus", 1, ", priority=1")})
    install(loser, **{loser: adder("plus", 2)})
    assert add(Host(), "plus") == 1


def test_first_use_from_many_threads(install):
    slow = "import time\ntime.sleep(0.05)\nCALLS = []\ndef ophost_kernels(): CALLS.append(1)"
    install("acme-ops", acme=slow + adder("plus", 1))
    host, barrier = Host(), threading.Barrier(8)
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda _: (barrier.wait(), add(host, "plus"))[1], range(8)))
    assert results == [1] * 8 and sys.modules["acme"].CALLS == [1]


def test_a_hook_may_import_a_module_that_is_calling_an_operator(install, host):
    ops = "from ophost import nd\nTWO = (nd.ones(1) + 1).asscalar()"
    hook = "import ophost\ndef ophost_operators():\n    from acme.ops import Add\n"
    install(
        "acme-ops",
        "acme = acme.plugin",
        acme__plugin=hook + "    return [ophost.Operator('plus', Add)]",
        acme__ops=ops + ADDER.format(decorator="", amount="TWO"),
    )
    importlib.import_module("acme.ops")
    assert add(host, "plus") == 2 and host.failures == []


def test_a_hook_may_import_a_module_that_another_thread_is_importing(install, tmp_path):
    install(
        "acme-ops",
        "acme = acme.plugin",
        acme__plugin="import acme\ndef ophost_kernels():\n"
        "    acme.in_hook.set()\n    __import__('acme.ops')",
        acme____init__="import threading\nin_hook, in_ops = threading.Event(), threading.Event()",
        acme__ops="import acme, ophost\nacme.in_ops.set()\nacme.in_hook.wait()\n"
        "ONE = ophost.nd.ones(1) * 1" + adder("plus", "ONE.asscalar()"),
    )
    code = """
        import faulthandler, threading, acme, ophost
        faulthandler.dump_traceback_later(120, exit=True)
        threading.Thread(target=__import__, args=["acme.ops"]).start()
        acme.in_ops.wait()
        print(ophost.nd.plus(ophost.nd.ones(1)).asscalar(), ophost.current_host().failures)
    """
    assert run_python(code, tmp_path) == "2.0 []"


def test_a_hook_that_calls_an_operator_claims_no_other_plugins_kernels(install):
    kernel = "[ophost.Kernel('plus', lambda op, data: data + 5)]"
    install("a-ops", first="import ophost\ndef ophost_operators(): ophost.nd.ones(1) + 1")
    install("b-ops", second=adder("plus", 1) + f"def ophost_kernels(): return {kernel}")
    with Host() as host:
        assert add(host, "plus") == 5


def test_loading_goes_on_after_ctrl_c(install):
    interrupt = "ERRORS = [KeyboardInterrupt]\ndef ophost_kernels():\n"
    install("acme-ops", acme=adder("plus", 1) + interrupt + "    if ERRORS: raise ERRORS.pop()")
    host = Host()
    with pytest.raises(KeyboardInterrupt):
        host.operators()
    assert add(host, "plus") == 1 and host.failures == []


def test_a_plugin_that_is_named_twice_is_loaded_once(install):
    install("acme-ops", acme=adder("plus", 1) + "CALLS = []\ndef ophost_kernels(): CALLS.append(1)")
    module = importlib.import_module("acme")
    host = Host(["acme", module])
    assert add(host, "plus") == 1 and host.failures == [] and module.CALLS == [1]


def test_reloading_a_plugins_module_replaces_its_operators(install, host, tmp_path):
    install("acme-ops", acme=adder("plus", 1))
    assert nd.plus(np.zeros(1)) == 1
    (tmp_path / "acme.py").write_text(adder("plus", 200))
    importlib.reload(sys.modules["acme"])
    assert nd.plus(np.zeros(1)) == add(host, "plus") == add(Host(), "plus") == 200
    assert host.describe("plus").provider == "acme-ops"
    host.unregister("plus")
    assert "plus" not in host.operators()


def test_hosts_do_not_affect_each_other():
    first, second = Host(), Host()
    with first:
        classic("mine", square_forward)
    second.unregister("relu")
    assert "mine" in first.operators() and "relu" in first.operators()
    assert "mine" not in second.operators() and "relu" not in second.operators()
    assert not hasattr(nd, "mine") and not hasattr(second.nd, "relu")


def test_the_current_host_is_per_task():
    async def current_inside(host):
        with host:
            await asyncio.sleep(0)
            return ophost.current_host()

    async def both(hosts):
        return await asyncio.gather(*map(current_inside, hosts))

    hosts = [Host(), Host()]
    assert asyncio.run(both(hosts)) == hosts


def test_backward_runs_on_the_host_that_ran_forward():
    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], nd.helper(in_data[0]))

    with Host() as other:
        classic("helper", square_forward)
        classic("outer", square_forward, backward)
    x = variable([3])
    with autograd.record():
        y = other.nd.outer(x)
    y.backward()
    assert listed(x.grad) == [9]


def test_registering_again_replaces(host):
    for amount in (1, 2):
        exec(adder("plus", amount), {})
        assert nd.plus(np.zeros(1)) == amount
    host.unregister("plus")
    assert not hasattr(nd, "plus")


def test_describe():
    described = Host().describe("Pooling")
    assert (described.provider, described.arguments) == ("ophost", ("data",))
    assert described.outputs == ("output",) and described.parameters["pool_type"].default == "max"
    assert "window" in described.doc and "quadratic" in dir(nd.contrib)


class TestKernels:
    @staticmethod
    def host_with(*kernels):
        plugins = [type("Plugin", (), {"ophost_kernels": lambda self, k=k: [k]})() for k in kernels]
        return Host(["ophost", *plugins])

    def test_one_serves_only_the_calls_that_it_fits(self):
        class Marked:
            def forward(self, data, *, call):
                return super().forward(data, call=call) + 100

        small = lambda op, shapes: shapes[0] == (1,)  # noqa: E731
        with self.host_with(Kernel("_contrib_quadratic", Marked, dtypes=["float32"], when=small)):
            assert nd.contrib.quadratic(np.ones(1, "float32"), a=1) == 101
            assert nd.contrib.quadratic(np.ones(1), a=1) == 1
            assert nd.contrib.quadratic(np.ones(2, "float32"), a=1).tolist() == [1, 1]
            assert gradient_of(lambda x: nd.contrib.quadratic(x, a=1), [3]) == [6]

    def test_priority_device_and_layout(self):
        def constant(value, **options):
            return Kernel("Pooling", lambda op, x: (np.full_like(x, value), None), **options)

        others = [constant(7, device="gpu", priority=9), constant(8, priority=-1)]
        host = self.host_with(
            constant(2, layout="NWC"), constant(3, layout="NWC", priority=1), *others
        )
        assert host.nd.Pooling(np.ones((1, 1, 1)), kernel=1) == 1
        assert host.nd.Pooling(np.ones((1, 1, 1)), kernel=1, layout="NWC") == 3
        with pytest.raises(ophost.PluginError, match="both provide a kernel"):
            self.host_with(constant(1), constant(2)).nd.Pooling(np.ones((1, 1, 1)), kernel=1)


def test_import_is_light():
    loaded = run_python("import sys, ophost; print(*sys.modules)").split()
    assert not {"numba", "scipy", "cffi", "pluggy", "ophost_ops"} & set(loaded)
    code = "import sys, ophost; ophost.current_host().operators(); print(*sys.modules)"
    assert not {"numba", "scipy"} & set(run_python(code).split())
