"""`ophost doctor`."""

import itertools
import platform
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import typer

from ophost.cli.output import say
from ophost.errors import OphostError
from ophost.registry.declarations import Kernel
from ophost.registry.host import Host, current_host
from ophost.runtime.clibrary import current_instruction_set
from ophost.runtime.dtypes import as_dtype
from ophost.runtime.kernel import kernel
from ophost.runtime.threads import get_num_threads, instruction_sets
from ophost.version import PLUGIN_API, VERSION
from ophost.viz import print_table

NO_CACHE = "no folder for compiled kernels is writable. Set NUMBA_CACHE_DIR to one that is."


@kernel
def _never_compiled() -> None:
    """Only asked where it would be cached."""


def cache_location() -> str | None:
    from ophost.runtime.jit import writable_cache_path  # which imports numba

    path = writable_cache_path(_never_compiled.dispatcher)
    if path is None:
        return None
    return (
        "__pycache__, beside each source"
        if path.endswith("__pycache__")
        else str(Path(path).parent)
    )


def doctor() -> None:
    """Report on plugins, clashes, the CPU, threads and the cache."""
    from importlib.metadata import version

    host, cache = current_host(), cache_location()
    problems = [*_operator_problems(host), *_kernel_problems(host), *([] if cache else [NO_CACHE])]
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", "cffi"))
    print_table(
        [
            ["ophost", f"{VERSION}, plugin API {PLUGIN_API}"],
            ["Python", f"{platform.python_version()} on {platform.machine()}, {libraries}"],
            ["Instruction set", f"{current_instruction_set()}, of {', '.join(instruction_sets())}"],
            ["Threads", str(get_num_threads())],
            ["Kernel cache", cache or "none"],
        ]
    )
    say()
    print_table([["Plugin", "Distribution", "Operators", "Kernels", ""], *_plugin_rows(host)])
    say()
    for line in _overrides(host):
        say(f"Note: {line}")
    problems = list(dict.fromkeys([*map(str, host.failures), *problems]))
    say("\n".join(f"Problem: {problem}" for problem in problems) or "No problems found.")
    if problems:
        raise typer.Exit(1)


def _plugin_rows(host: Host) -> Iterator[list[str]]:
    claims = ((name, *claim) for name in host.operators() for claim in host._claims[name])
    operators = Counter(provider for name, each, provider in claims if each.name == name)
    kernels = Counter(provider for _, provider in host._kernels)
    for source in (plugin.provider for plugin in host._installed):
        state = "FAILED" if source in host._failures else "ok"
        yield [source.name, str(source), str(operators[source]), str(kernels[source]), state]


def _operator_problems(host: Host) -> Iterator[str]:
    """Resolving a name imports a deferred operator, and meets any clash."""
    for name in host.operators():
        try:
            host._resolve_name(name)
        except OphostError as error:
            yield str(error)


def _kernel_problems(host: Host) -> Iterator[str]:
    rivals = list(host._kernels)
    for each, provider in host._kernels:
        try:
            operator = host._resolve_name(each.operator)
            if operator.is_own(provider):
                rivals.remove((each, provider))
            operator._kernel_class(each, provider)
        except OphostError as error:
            yield f"the kernel {each.label!r} of '{provider}' cannot be used: {error}"
    for (one, first), (other, second) in itertools.combinations(rivals, 2):
        if first != second and _are_tied(one, other):
            yield f"'{first}' and '{second}' give {one.operator!r} kernels of the same priority."


def _are_tied(one: Kernel, other: Kernel) -> bool:
    """Whether some call is sure to fit both, with nothing to choose between them."""
    if (one.stypes or other.stypes) and not set(one.stypes or ()) & set(other.stypes or ()):
        return False
    ranks = {(each.operator, each.device, each.priority) for each in (one, other)}
    dtypes = [set(map(as_dtype, each.dtypes)) for each in (one, other) if each.dtypes is not None]
    if len(ranks) > 1 or one.priority < 0 or one.when or other.when:
        return False
    share_layout = len({one.layout, other.layout} - {None}) < 2
    return share_layout and (not dtypes or bool(dtypes[0] & dtypes[-1]))


def _overrides(host: Host) -> Iterator[str]:
    for name in host.operators():
        claims = sorted(host._distinct_claims(name), key=lambda claim: -claim[0].priority)
        if len(claims) > 1 and claims[0][0].priority > claims[1][0].priority:
            yield f"{name!r} of '{claims[0][1]}' outranks that of '{claims[1][1]}'."
