"""A pickled or copied Module has its symbol, settings and weights, and is bound again."""

import logging
from typing import Any


def reduced(module: Any) -> tuple[Any, ...]:
    state = vars(module) | {
        "logger": None if module.logger is logging else module.logger,
        "binded": False,
        "optimizer_initialized": False,
        "_replicas": None,
        "_weight_update": None,
        "_loaded": module.get_params() if module.params_initialized else None,
    }
    shapes = (module.data_shapes, module.label_shapes) if module.binded else None
    return _restored, (type(module), state, shapes)


def _restored(cls: type, state: dict[str, Any], shapes: Any) -> Any:
    module: Any = object.__new__(cls)
    vars(module).update(state, logger=state["logger"] or logging)
    if shapes:
        flags = module.for_training, module.inputs_need_grad
        module.bind(*shapes, *flags, grad_req=module._grad_req)
    return module
