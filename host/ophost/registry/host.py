"""A Host owns a choice of plugins, the operators that they declare, and its caches."""

import contextlib
import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ophost.contract.tables import Allowance
from ophost.errors import (
    OphostError,
    ParameterError,
    PluginError,
    UnknownOperatorError,
    blame,
    suggest,
)
from ophost.registry import discovery, ledger
from ophost.registry.declarations import (
    SCRIPT,
    Declaration,
    Device,
    Extension,
    Kernel,
    Operator,
    Pass,
    Provider,
)
from ophost.registry.discovery import Failure, Plugin, is_named, origin_of
from ophost.registry.extensions import Extensions
from ophost.registry.observers import Observer, Observers
from ophost.registry.resolved import Description, ResolvedOperator, as_prop_class
from ophost.runtime.context import Backends

if TYPE_CHECKING:
    from ophost.registry.hooks import PluginManager

_Class = TypeVar("_Class", bound=type)
_Claim = tuple[Operator, Provider]
# A plugin may call sys.exit() as it is imported, but Ctrl-C is not its failure.
_PLUGIN_FAULTS = (Exception, SystemExit)


class Host:
    """A set of operators. `with host:` makes it current for this thread or task.

    plugins: the entry-point or distribution names to load, and any objects that implement the
        hooks. By default, all installed plugins.
    blocked: names never to import. "ophost" blocks the built-in operators.
    passes: if false, or with `OPHOST_PASSES=0` in the environment, graphs run as they were written.

    Nothing is scanned or imported until an operator is first needed.
    """

    #: This host's `nd` and `sym`, which `namespace` attaches.
    nd: Any
    sym: Any

    def __init__(
        self, plugins: Iterable[Any] | None = None, blocked: Iterable[str] = (), passes: bool = True
    ) -> None:
        #: Whether bound graphs are rewritten by the passes. It may be changed at any time.
        self.passes = passes and os.environ.get("OPHOST_PASSES") != "0"
        self._wanted = None if plugins is None else _listed(plugins)
        self._blocked = _listed(blocked)
        self._renew_locks()
        self._manager: PluginManager | None = None
        self._installed: list[Plugin] = []
        self._pending: list[Plugin] | None = None
        self._failures: dict[Provider, Failure] = {}
        self._claims: dict[str, list[_Claim]] = {}
        self._kernels: list[tuple[Kernel, Provider]] = []
        self._passes: list[tuple[Pass, Provider]] = []
        self._extensions = Extensions()
        self._observers = Observers()
        self._drop_caches()
        _hosts.add(self)

    def _renew_locks(self) -> None:
        self._lock = threading.RLock()  # for the tables; no plugin's code runs under it
        self._plugin_locks: dict[Plugin, threading.RLock] = {}  # so that hooks are called once

    def _drop_caches(self) -> None:
        # Replaced, not cleared: a thread that is resolving a name then fills only the old ones.
        self._epoch = object()  # in the key of whatever graphs cache
        self._by_name: dict[str, ResolvedOperator] = {}
        self._by_op_type: dict[str, ResolvedOperator] = {}
        self._functions: dict[tuple[object, str], Callable[..., Any]] = {}
        self._calls: dict[tuple[Any, ...], Any] = {}
        self._plans: dict[tuple[Any, ...], Any] = {}
        self._allowance = Allowance()

    def __enter__(self) -> Self:
        _outer.set((*_outer.get(), current_host()))
        current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        *others, previous = _outer.get()
        _outer.set(tuple(others))
        current.set(previous)

    @property
    def failures(self) -> list[Failure]:
        """The plugins that could not be loaded, each with its cause."""
        self._load()
        return list(self._failures.values())

    def operators(self) -> list[str]:
        """The sorted names of all operators, aliases included. Imports no deferred one."""
        self._load()
        with self._lock:
            return sorted(name for name, claims in self._claims.items() if claims)

    def describe(self, name: str) -> Description:
        """An operator's provider, inputs, outputs, parameters, kernels and documentation."""
        return self._resolve_op_type(name).describe()

    def provided(self, kind: type[Extension]) -> list[str]:
        """The sorted names of one kind: `Iterator`, `KVStore` or `Device`. Imports none."""
        self._load()
        return self._extensions.names(kind)

    def find(self, kind: type[Extension], name: str, advice: str = "") -> Any:
        """The class under `name` or "plugin:name". If there is none, the error gives `advice`."""
        declaration, provider = self._extensions.choose(kind, name, self.failures, advice)
        return self._import(declaration.target, provider, f"the {kind.noun} {name!r}")

    def register(
        self,
        name: str | Declaration,
        target: type | str | None = None,
        *,
        aliases: Sequence[str] = (),
        priority: int = 0,
    ) -> Any:
        """Add an operator to this host alone, replacing one that was added under that name.

        Without `target` this is a class decorator. It also takes whatever a hook may declare.
        """
        if not isinstance(name, Declaration):
            if target is None:
                return lambda cls: self.register(name, cls, aliases=aliases, priority=priority)
            checked = target if isinstance(target, str) else as_prop_class(target)
            name = Operator(name, checked, aliases=aliases, priority=priority)
        with self._lock:
            if isinstance(name, Operator):
                self._remove(lambda each, provider: provider is SCRIPT and each.name == name.name)
            self._add([name], SCRIPT)
        return name.target

    def unregister(self, name: str) -> None:
        """Remove from this host the operator that `name` stands for, with its aliases."""
        self._load()
        with self._lock:
            declaration, _ = self._choose(name, prefer_script=True)
            identity = _identity(declaration)
            self._remove(lambda each, provider: _identity(each) == identity)

    def add_observer(self, observer: Observer) -> None:
        """Call its `enter` and `leave` round each operator that this host runs, on any thread."""
        if not all(callable(getattr(observer, name, None)) for name in ("enter", "leave")):
            raise ParameterError(f"an observer needs enter and leave methods, unlike {observer!r}")
        with self._lock:
            self._observe([*self._observers.other_than(observer), observer])

    def remove_observer(self, observer: Observer) -> None:
        """Undo `add_observer`. Once none is left, calls cost what they did before."""
        with self._lock:
            self._observe(self._observers.other_than(observer))

    def _observe(self, observers: list[Observer]) -> None:
        if self._observers.replace(observers):
            # Refitted, not made anew, or a profile would show operators preparing themselves again.
            self._plans = {key: self._observers.fit(p) for key, p in self._plans.copy().items()}
            self._calls = {}

    def _add(self, declarations: Iterable[Declaration], provider: Provider) -> None:
        for declaration in declarations:
            if isinstance(declaration, Kernel):
                self._kernels.insert(0, (declaration, provider))  # the latest wins a tie
            elif isinstance(declaration, Extension):
                self._extensions.add(declaration, provider)
            elif isinstance(declaration, Pass):
                others = [
                    p for p in self._passes if (p[0].name, p[1]) != (declaration.name, provider)
                ]
                ranked = [*others, (declaration, provider)]
                self._passes = sorted(ranked, key=lambda pair: (-pair[0].priority, pair[0].name))
            else:
                for name in (declaration.name, *declaration.aliases):
                    self._claims[name] = [*self._claims.get(name, ()), (declaration, provider)]
        self._drop_caches()

    def _remove(self, matches: Callable[[Operator, Provider], bool]) -> None:
        for name, claims in self._claims.items():
            self._claims[name] = [claim for claim in claims if not matches(*claim)]
        self._drop_caches()

    def _load(self) -> None:
        if self._pending == []:
            return
        with self._lock:
            if self._pending is None:
                self._pending = self._select()
            pending = list(self._pending)
        for plugin in pending:
            # A plugin's package may call an operator as it is imported, and so lead here.
            is_early = ledger.is_importing_package_of(plugin.module)
            try:
                self._install(plugin, is_early)
            except _PLUGIN_FAULTS as error:
                self._fail(plugin.provider, error)
                if not is_early:  # or else it is tried again, once its modules are whole
                    self._settle(plugin, [])

    def _select(self) -> list[Plugin]:
        from ophost.registry.hooks import PluginManager

        self._manager = PluginManager()
        chosen = self._installed = discovery.installed_plugins()
        if self._wanted is not None:
            names = [name for name in self._wanted if isinstance(name, str)]
            for name in names:
                if not any(is_named(plugin.provider, [name]) for plugin in chosen):
                    self._fail(Provider(name), PluginError("it is not installed"))
            chosen = [plugin for plugin in chosen if is_named(plugin.provider, names)]
            chosen += [discovery.plugin_of(p) for p in self._wanted if not isinstance(p, str)]
        allowed = [plugin for plugin in chosen if not is_named(plugin.provider, self._blocked)]
        return discovery.without_repeats(allowed)

    def _install(self, plugin: Plugin, is_early: bool) -> None:
        hooks = discovery.import_plugin(plugin)
        if discovery.is_half_imported(hooks) or (self, plugin) in _installing.get():
            return  # its import or one of its hooks has called an operator
        # An importing thread must not wait: the hooks may be waiting for its module.
        lock = self._plugin_locks.setdefault(plugin, threading.RLock())
        with contextlib.nullcontext() if is_early else lock:
            if self._manager is None or plugin not in (self._pending or ()):
                return
            token = _installing.set((*_installing.get(), (self, plugin)))
            try:
                declared = discovery.declarations_of(plugin, hooks, self._manager, self._installed)
            finally:
                _installing.reset(token)
            self._failures.pop(plugin.provider, None)
            self._settle(plugin, declared)

    def _settle(self, plugin: Plugin, declarations: list[Declaration]) -> None:
        with self._lock:
            if self._pending and plugin in self._pending:
                self._add(declarations, plugin.provider)
                self._pending = [other for other in self._pending if other != plugin]

    def _fail(self, provider: Provider, error: BaseException) -> None:
        self._failures.setdefault(provider, Failure(provider.name, provider.distribution, error))

    def _import(self, target: Any, provider: Provider, what: str) -> Any:
        try:
            return discovery.import_target(target)
        except _PLUGIN_FAULTS as error:
            self._fail(provider, error)
            raise PluginError(
                f"{what} of '{provider}' failed to load: {type(error).__name__}: {error}"
            ) from error

    def _resolve_name(self, name: str) -> ResolvedOperator:
        """The operator behind `nd.<name>`: a plugin's, before one that the program registered."""
        self._load()
        cache = self._by_name
        return cache.get(name) or cache.setdefault(name, self._resolve(name, prefer_script=False))

    def _resolve_op_type(self, name: str) -> ResolvedOperator:
        """The operator behind `op_type=name`: the program's own first.

        In MXNet these are two namespaces, and a custom "softmax" often calls `nd.softmax`.
        """
        self._load()
        cache = self._by_op_type
        if name not in cache:
            is_contrib = not self._claims.get(name) and self._claims.get(f"_contrib_{name}")
            cache[name] = self._resolve(f"_contrib_{name}" if is_contrib else name, True)
        return cache[name]

    def _resolve(self, name: str, prefer_script: bool) -> ResolvedOperator:
        declaration, provider = self._choose(name, prefer_script)
        target = self._import(declaration.target, provider, f"the operator {name!r}")
        target = discovery.class_in(target, declaration.name)
        names = {declaration.name, *declaration.aliases}
        kernels = [
            (kernel, source)
            for kernel, source in list(self._kernels)
            if kernel.operator in names and self._is_meant_for(kernel, source, provider)
        ]
        try:
            return ResolvedOperator(self, declaration, provider, as_prop_class(target), kernels)
        except OphostError as error:
            blame(error, name, "the definition")
            raise

    def _is_meant_for(self, kernel: Kernel, source: Provider, provider: Provider) -> bool:
        """If the program has a namesake of a plugin's operator, each keeps its own kernels."""
        sides = {claimant is SCRIPT for _, claimant in self._distinct_claims(kernel.operator)}
        return len(sides) < 2 or (source is SCRIPT) == (provider is SCRIPT)

    def _distinct_claims(self, name: str) -> list[_Claim]:
        # Importing or reloading a plugin's module by hand registers its operators once more.
        # They are still the plugin's, and the program's class is the newer one.
        claims = self._claims.get(name, [])
        own = {_identity(each): each for each, provider in claims if provider is SCRIPT}
        packaged = [
            (_renewed(e, own.get(_identity(e), e)), p) for e, p in claims if p is not SCRIPT
        ]
        repeated = {_identity(each) for each, _ in packaged}
        return packaged + [(each, SCRIPT) for key, each in own.items() if key not in repeated]

    def _choose(self, qualified: str, prefer_script: bool) -> _Claim:
        source, _, name = str(qualified).rpartition(":")
        claims = [c for c in self._distinct_claims(name) if not source or is_named(c[1], [source])]
        if not claims:
            raise self._unknown(str(qualified))

        def rank(claim: _Claim) -> tuple[int, bool]:
            return claim[0].priority, (claim[1] is SCRIPT) == prefer_script

        best = max(claims, key=rank)
        for other in claims:
            if rank(other) == rank(best) and other[0].target != best[0].target:
                raise PluginError(
                    f"'{best[1]}' and '{other[1]}' both provide {name!r}. Rename one or give it a "
                    f"priority, or choose with op_type='{other[1]}:{name}'."
                )
        return best

    def _unknown(self, name: str) -> UnknownOperatorError:
        failures = list(self._failures.values())
        known = [known for known, claims in list(self._claims.items()) if claims]
        causes = "".join(f" {failure}" for failure in failures)
        error = UnknownOperatorError(
            f"there is no operator {name!r}.{suggest(name, known)}{causes}"
        )
        error.__cause__ = failures[0].error if failures else None
        return error


def _identity(declaration: Operator) -> tuple[str, str]:
    return declaration.name, origin_of(declaration.target)


def _renewed(old: Operator, new: Operator) -> Operator:
    return dataclasses.replace(old, target=new.target, priority=max(old.priority, new.priority))


def _listed(items: Iterable[Any]) -> list[Any]:
    return [items] if isinstance(items, str) else list(items)


def _renew_locks() -> None:
    for host in _hosts:
        host._renew_locks()


_hosts: weakref.WeakSet[Host] = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_locks)

current: ContextVar[Host] = ContextVar("host", default=Host())  # noqa: B039  # shared on purpose
_installing: ContextVar[tuple[tuple[Host, Plugin], ...]] = ContextVar("installing", default=())
_outer: ContextVar[tuple[Host, ...]] = ContextVar("outer_hosts", default=())
#: The host of the innermost `with host:`, or else the default one, which has every plugin.
current_host: Callable[[], Host] = current.get
Backends.names = lambda: current_host().provided(Device)
Backends.find = lambda device_type: current_host().find(
    Device, device_type, "Use cpu(), or install one: ophost-cuda provides gpu()."
)


def register(
    reg_name: str, *, aliases: Sequence[str] = (), priority: int = 0
) -> Callable[[_Class], _Class]:
    """A class decorator that makes a `CustomOpProp` an operator.

    In a plugin's module it declares the operator to every host that loads the plugin. Elsewhere
    it adds the operator to the current host.
    """
    if not isinstance(reg_name, str):
        raise PluginError('register needs a name: write @register("name")')

    def decorate(cls: _Class) -> _Class:
        declaration = Operator(reg_name, as_prop_class(cls), aliases=aliases, priority=priority)
        if ledger.note(declaration):
            current_host().register(declaration)
        return cls

    return decorate
