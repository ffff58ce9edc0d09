"""`ophost new`, `list`, `show`, `doctor`, `bench` and `warm`, and the pytest plugin."""

import json
import re
import tomllib
from pathlib import Path

import pytest

import ophost
from ophost.testing.pytest_plugin import contract_test
from support import run_python

ACME = '''
import ophost

@ophost.register("twice", aliases=["double"])
class Twice(ophost.ArrayOp):
    """Doubles [bold]it\\x1b[2J."""
    shift: float = 0.0
    def forward(self, data): return 2 * data + self.shift
    def backward(self, grad): return 2 * grad
    samples = lambda rng: [ophost.Sample("row", [rng.random(3)])]

def narrow(op, data): return data + data + op.shift
def large(op, data): return data + data + op.shift

def ophost_kernels():
    yield ophost.Kernel("twice", narrow, dtypes=["float32"], priority=1)
    yield ophost.Kernel("twice", large, when=lambda op, shapes: shapes[0][0] > 9, priority=2)
'''
DEFERRED = """
import ophost
def ophost_operators(): return [ophost.Operator("heavy", "not_installed:Heavy")]
"""


def test_list_imports_no_deferred_operator(command, install):
    install("acme", ACME)
    install("deferred", DEFERRED)
    assert re.search(r"twice +acme +own, .*narrow \(acme\) +double", command("list").text)
    (entry,) = json.loads(command("list", "deferred", "--json").text)
    assert entry == {"name": "heavy", "provider": "deferred", "aliases": [], "kernels": []}
    assert command("list", "nobody").status == 1


def test_help_and_list_import_nothing_heavy():
    code = """
        import sys
        from ophost.cli import app
        for words in (["--help"], ["list", "ophost"]):
            app(words, standalone_mode=False)
        print("heavy:", {"numba", "scipy", "cffi", "pytest", "rich.markdown"} & sys.modules.keys())
    """
    assert run_python(code).endswith("heavy: set()")


def test_show_says_which_kernel_wins_and_why(command, install):
    install("acme", ACME)
    text = command("show", "double").text
    assert text.startswith("twice(data, shift=0.0) -> output")
    assert r"Doubles [bold]it\x1b[2J." in text
    assert re.search(r"large .*needs its `when`.*\nnarrow .*wins", text)
    assert re.search(
        r"large .*wins.*\nnarrow .*outranked", command("show", "twice", "--shape", "10").text
    )
    text = command("show", "twice", "--shape", "3", "--dtype", "data=float64").text
    assert re.search(r"needs float32\n.*own.*wins", text)
    assert "Did you mean 'twice'" in command("show", "twise").text


@pytest.mark.parametrize("name", ["Convolution", "Concat", "ROIAlign", "_zeros"])
def test_show_describes_a_built_in(command, name):
    assert "Provider: ophost" in command("show", name).text


def test_doctor_finds_nothing_wrong(command):
    status, text = command("doctor")
    assert status == 0, text
    assert ophost.current_instruction_set() in text


def test_doctor_names_each_problem(command, install):
    install("acme", ACME)
    install("rival", ACME)
    install("deferred", DEFERRED)
    install("broken", "raise OSError('wrong ELF class')")
    status, text = command("doctor")
    assert status == 1
    for problem in ("ELF class", "'acme' and 'rival' both provide 'twice'", "not_installed"):
        assert problem in text
    assert "kernels of the same priority" in text


def test_bench_has_a_row_for_each_kernel_that_fits(command, install):
    install("acme", ACME)
    status, text = command("bench", "twice", "--shape", "2,3", "--seconds", "0")
    assert status == 0, text
    kernels = re.findall(r"float32\(2, 3\) +(.*?) +[\d.]+ [um]s +[\d.]+ [um]s", text)
    assert kernels == ["narrow", "(the operator's own)"]


def test_warm_leaves_nothing_to_compile(command, install, tmp_path):
    command("new", "soft", "--kind", "numba")
    install("acme", Path("soft/src/soft/soft.py").read_text())
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert "ready   soft" in run_python(
        "from ophost.cli import app; app(['warm', 'acme'])", **cache
    )
    code = """
        import acme, ophost
        ophost.nd.soft(ophost.nd.array([1]))
        stats = acme._forward.dispatcher.stats
        print(len(stats.cache_hits), len(stats.cache_misses))
    """
    assert run_python(code, **cache) == "1 0"


def test_new_writes_a_plugin_that_passes(command):
    assert command("new", "ophost-Soft.Step").status == 0
    project = tomllib.loads(Path("ophost-Soft.Step/pyproject.toml").read_text())["project"]
    assert project["entry-points"] == {"ophost": {"ophost-Soft.Step": "ophost_soft_step"}}
    assert re.fullmatch(r"ophost>=[\d.]+,<[\d.]+", project["dependencies"][0])
    status, text = command("check", "ophost-Soft.Step/src/ophost_soft_step/soft_step.py")
    assert status == 0, text


@pytest.mark.parametrize(
    "words",
    [["9lives"], ["a b"], ["x-"], ["é"], ['a"b'], ["a\n"], ["class"], ["json"], ["NumPy"], ["/"],
     ["relu"], ["load"], ["fine", "--operator", "a.b"], ["fine", "--operator", ""]],
    ids=repr,
)  # fmt: skip
def test_new_refuses_a_bad_name(command, words):
    status, text = command("new", *words)
    assert status == 1
    assert re.search("no valid|already provides", text)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("existing", ["acme", "acme/README.md", "acme/tests"])
def test_new_overwrites_nothing(command, existing):
    Path(existing).parent.mkdir(exist_ok=True)
    Path(existing).write_text("mine")
    assert command("new", "acme").status == 1
    assert [str(path) for path in Path().rglob("*") if path.is_file()] == [existing]
    assert Path(existing).read_text() == "mine"


def test_the_contract_test_covers_a_distribution_and_never_nothing(install):
    install("acme", ACME)
    test = contract_test("acme")
    assert test.pytestmark[0].args == ("op", ["twice"])
    test("twice")
    with pytest.raises(ophost.PluginError, match="no installed distribution 'acne'"):
        contract_test("acne")
