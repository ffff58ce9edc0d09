"""Choose operators by where they come from."""

from collections.abc import Callable

from ophost.errors import PluginError
from ophost.registry.declarations import Provider
from ophost.registry.discovery import is_named
from ophost.registry.host import current_host


def operators_of(distribution: str) -> list[str]:
    """The operators that a distribution or one of its plugins provides, or gives a kernel.

    Raises `PluginError` if it failed to load, or if there are none.
    """
    for failure in current_host().failures:
        if is_named(Provider(failure.plugin, failure.distribution), [distribution]):
            raise PluginError(str(failure)) from failure.error
    names = operators_from(lambda provider: is_named(provider, [distribution]))
    if not names:
        raise PluginError(f"no installed distribution {distribution!r} provides an operator")
    return names


def operators_from(is_wanted: Callable[[Provider], bool]) -> list[str]:
    """The same for any providers. A name that several claim comes as "provider:name"."""
    host = current_host()
    names = set()
    for name in host.operators():
        claims = host._distinct_claims(name)
        for declaration, provider in claims:
            if declaration.name == name and is_wanted(provider):
                names.add(name if len(claims) == 1 else f"{provider}:{name}")
    kernels = {kernel.operator for kernel, provider in host._kernels if is_wanted(provider)}
    return sorted(names | kernels)
