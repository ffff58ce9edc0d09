"""How the functions of `nd.random` reach their operators."""

import sys
from typing import Any

from ophost.dispatch.invoke import plan_for
from ophost.dispatch.keys import is_plain, remember
from ophost.operator_table import SAMPLERS
from ophost.registry.host import current_host
from ophost.runtime.context import current_context
from ophost.runtime.modes import this_thread
from ophost.sampling import drawer

_draw_anew = drawer(sys.modules["ophost.nd"])


def draw(
    kind: str, values: Any, shape: Any, dtype: Any, ctx: Any, out: Any, more: dict[str, Any]
) -> Any:
    """A repeated call goes straight to its plan: finding that would cost more than a small draw."""
    if out is not None or more:
        return _draw_anew(kind, values, shape, dtype, ctx, out, more)
    host = current_host()
    calls, key = host._calls, (kind, values, shape, dtype, ctx or current_context())
    try:
        found = calls.get(key)
    except TypeError:  # a list or a NumPy array
        return _draw_anew(kind, values, shape, dtype, ctx, out, more)
    if found is not None:
        plan, state = found
        return plan.forward(state, (), this_thread.modes.training, False)[0]

    result = _draw_anew(kind, values, shape, dtype, ctx, out, more)
    if is_plain([values, shape]) and not isinstance(ctx, str):
        operator = host._resolve_name(SAMPLERS[kind].from_numbers)
        params = dict(zip(SAMPLERS[kind].parameters, values, strict=True))
        params |= {name: v for name, v in (("shape", shape), ("dtype", dtype)) if v is not None}
        plan = plan_for(operator, (), params, (), result.context)
        if plan.is_stateless:
            state = plan.start({name: params[name] for name in operator.runtime_fields & {*params}})
            remember(calls, key, (plan, state))
    return result
