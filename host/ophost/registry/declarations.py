"""What plugins' hooks return."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from ophost.errors import ContractError


@dataclass(frozen=True)
class Operator:
    """An operator. `target` is its `CustomOpProp` class, or "module:Class" to import on first use.

    It may also be "module" alone, for the class which that module registers under `name`.
    Of two operators with one name, the higher `priority` wins, and equal ones are an error.
    """

    name: str
    target: type | str
    _: KW_ONLY
    aliases: Sequence[str] = ()
    priority: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.aliases, str) or not isinstance(self.priority, int | float):
            raise ContractError(f"{self.name!r} needs a list of aliases, and a numeric priority")
        for name in (self.name, *self.aliases):
            if not isinstance(name, str) or not name or ":" in name:
                raise ContractError(f"an operator's name should be text without ':', not {name!r}")


@dataclass(frozen=True)
class Kernel:
    """Another implementation of an existing operator.

    `target` is a class whose methods replace the operator's (`forward` and `backward` of an
    `ArrayOp`, or `create_operator`), a function that replaces `forward`, or "module:name" for
    either. It serves the calls on `device` whose first input has one of `dtypes`, whose `layout`
    parameter is `layout`, and for which `when(prop, in_shapes)` is true. Of those that fit, the
    highest `priority` wins; the operator's own code ranks just below 0.

    One with `stypes` is a sparse kernel: a class with storage inference, and `forward_sparse` for
    an `ArrayOp`. It serves only the calls with an input of one of these types, ahead of all others.
    """

    operator: str
    target: Any
    _: KW_ONLY
    device: str = "cpu"
    dtypes: Sequence[Any] | None = None
    layout: str | None = None
    stypes: Sequence[str] | None = None
    when: Callable[..., bool] | None = None
    priority: int = 0

    @property
    def label(self) -> str:
        return self.target if isinstance(self.target, str) else str(self.target.__name__)


@dataclass(frozen=True)
class Pass:
    """A rewrite of graphs, applied when one is bound, the highest `priority` first.

    `target(symbol, is_train)`, or "module:function" for it, returns a symbol with the same outputs
    and no new arguments. `Symbol.rewrite` helps to make one.
    """

    name: str
    target: Any
    _: KW_ONLY
    priority: int = 0


@dataclass(frozen=True)
class Extension:
    """Something that `Host.find` gives by kind and name.

    `target` is a class, or "module:Class" to import on first use. Of two with one name, the higher
    `priority` wins, then the program's own; equal ones are an error.
    """

    name: str
    target: Any
    _: KW_ONLY
    priority: int = 0
    noun: ClassVar[str]

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or ":" in self.name:
            raise ContractError(f"the name should be text without ':', not {self.name!r}")
        if not isinstance(self.priority, int | float):
            raise ContractError(f"the {self.noun} {self.name!r} needs a numeric priority")


class Iterator(Extension):
    """A data iterator, which becomes `io.<name>`."""

    noun = "iterator"


class KVStore(Extension):
    """A kind of KVStore, which `kv.create(name)` makes."""

    noun = "KVStore"


class Device(Extension):
    """A type of device, for the contexts whose `device_type` is `name`."""

    noun = "device"


class Quantizer(Extension):
    """The quantized form of the operator `name`, if that does not declare one itself.

    `target(prop)`, or "module:function" for it, does as `CustomOpProp.quantized_form` would.
    """

    noun = "quantizer"


Declaration = Operator | Kernel | Pass | Extension


@dataclass(frozen=True)
class Provider:
    """Where declarations come from: a plugin, or the running program."""

    name: str
    distribution: str | None = None

    def __str__(self) -> str:
        return self.distribution or self.name


SCRIPT = Provider("script")
