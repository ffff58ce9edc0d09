"""From a call written as for `nd`, on another library's arrays, to a recipe and its inputs."""

import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from ophost.bridge.recipes import OperatorRecipe
from ophost.contract.abstract_plan import abstract_array
from ophost.contract.prop import CustomOpProp
from ophost.dispatch import arguments
from ophost.dispatch.keys import is_plain, quick_key, remember
from ophost.errors import InputError, ParameterError, blame
from ophost.namespace import PREFIXES, described, offer_operators
from ophost.registry.host import current_host
from ophost.registry.resolved import ResolvedOperator
from ophost.runtime.dtypes import FLOAT32
from ophost.sampling import offer_samplers

Callback = Callable[[str, tuple[Any, ...], dict[str, Any]], Any]


def mirror(module_name: str, callback: Callback, extras: Sequence[str] = ()) -> None:
    """Give a module the current host's operators, `Custom`, `contrib`, `linalg` and `random`.

    Each function returns `callback(op_name, args, keywords)`, which are what `arrange` takes.
    `extras` name keywords of the bridge's own, for the signatures; the callback removes them.
    """

    def make(op_name: str, cls: type[CustomOpProp]) -> Any:
        def function(*args: Any, **keywords: Any) -> Any:
            return callback(op_name, args, keywords)

        return described(function, op_name, cls, *extras)

    def Custom(*args: Any, op_type: str, **keywords: Any) -> Any:
        """Call the operator `op_type`, which "distribution:name" picks from one package."""
        keywords["op_type"] = op_type
        return callback("Custom", args, keywords)

    module = sys.modules[module_name]
    vars(module)["Custom"] = Custom
    offer_operators(module, make)
    for name, prefix in PREFIXES.items():
        child = ModuleType(f"{module_name}.{name}", f"The operators {prefix}*.")
        offer_operators(child, make, prefix)
        sys.modules[child.__name__] = vars(module)[name] = child
    offer_samplers(module)


def arrange(
    op_name: str, args: Sequence[Any], keywords: dict[str, Any], kinds: tuple[type, ...]
) -> tuple[OperatorRecipe, Sequence[Any]]:
    """The recipe of the call `nd.<op_name>(*args, **keywords)`, and its inputs in order.

    Inputs are instances of `kinds`, and auxiliary states come last. The recipe belongs to the
    current host.
    """
    host, key = current_host(), None
    for value in args:
        if not isinstance(value, kinds):
            break
    else:
        key = ("bridge", op_name, len(args), quick_key(keywords) if keywords else b"")
        recipe = host._calls.get(key)
        if recipe is not None:
            return recipe, args

    given, is_custom = dict(keywords), op_name == "Custom"
    given.pop("name", None)
    name = given.pop("op_type") if is_custom else op_name
    operator = host._resolve_op_type(name) if is_custom else host._resolve_name(name)
    try:
        inputs, params, absent = _sort(operator, args, given, kinds)
    except Exception as error:
        blame(error, operator.name, "the arguments")
        raise
    recipe = OperatorRecipe.of(name, is_custom, params, absent)
    if key is not None and is_plain(list(keywords.values())):
        remember(host._calls, key, recipe)
    return recipe, inputs


def _sort(
    operator: ResolvedOperator,
    args: Sequence[Any],
    keywords: dict[str, Any],
    kinds: tuple[type, ...],
) -> tuple[list[Any], dict[str, Any], tuple[str, ...]]:
    """Let the host sort the call, with a placeholder for each foreign array."""
    if keywords.pop("out", None) is not None:
        raise ParameterError("a bridge takes no out=. Use the result.")
    for name in keywords.keys() & operator.parameter_names:
        if isinstance(keywords[name], kinds):
            raise ParameterError(f"{name} is a parameter, so should be a plain value, not an array")
    arguments.split_positional(operator, args, kinds)  # for errors that name the foreign type
    foreign = {}

    def disguise(value: Any) -> Any:
        if not isinstance(value, kinds):
            return value
        placeholder = abstract_array((1,), FLOAT32)
        foreign[id(placeholder)] = value, placeholder
        return placeholder

    named = {name: disguise(value) for name, value in keywords.items()}
    arranged = arguments.arrange(operator, [*map(disguise, args)], named)
    if any(id(array) not in foreign for array in arranged.inputs):
        raise InputError(f"every input should be a {kinds[0].__name__}. Convert the others.")
    return [foreign[id(x)][0] for x in arranged.inputs], arranged.params, arranged.absent
