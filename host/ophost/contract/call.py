"""What an `ArrayOp` may ask of the host during one forward or backward pass."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from ophost.array.derived import derived
from ophost.array.ndarray import NDArray
from ophost.contract.resources import Resources
from ophost.errors import ContractError
from ophost.runtime.context import Allocator
from ophost.runtime.dtypes import Array

if TYPE_CHECKING:
    from ophost.contract.array_plan import ArrayPlan


class Call(Resources):
    """Given to a `forward` or `backward` that has a keyword-only parameter named `call`."""

    __slots__ = (
        "_buffers",
        "_inputs",
        "_plan",
        "_wanted",
        "in_dtypes",
        "in_shapes",
        "out_shapes",
        "prepared",
        "will_backward",
    )

    def __init__(
        self,
        plan: "ArrayPlan",
        is_train: bool,
        will_backward: bool,
        buffers: Sequence[Any] = (),
        wanted: Sequence[Any] = (),
        inputs: Sequence[NDArray] = (),
    ) -> None:
        self._inputs = inputs
        self._plan, self._buffers, self._wanted = plan, buffers or plan.new_output, wanted
        self.context, self.is_train = plan.ctx, is_train
        #: If false, forward may return None for its hidden outputs.
        self.will_backward = will_backward
        #: What the operator's `prepare` returned for these shapes and dtypes.
        self.prepared = plan.prepared
        #: The shapes and dtypes of the inputs that were given, as forward sees them.
        self.in_shapes, self.in_dtypes = plan.in_shapes, plan.in_dtypes
        #: The inferred shapes of the outputs.
        self.out_shapes: list[Any] = plan.out_shapes

    def output(self, index: int = 0) -> Array:
        """A buffer for an output, to fill and return. Zeros, unless `writes_everything`."""
        allocate: Allocator | None = self._buffers[index]
        if allocate is None:
            raise ContractError("an output whose shape depends on the values has no buffer")
        return allocate()

    def gradient(self, index: int = 0) -> Array:
        """The same for the gradient of one of the inputs that were given."""
        return self._plan.new_gradient[index]()

    def wants(self, index: int) -> bool:
        """In backward, whether that input's gradient is needed. If not, None may be returned."""
        return bool(self._wanted[index])

    def derived(self, index: int, key: Hashable, make: Callable[[], Any]) -> Any:
        """In forward, `make()`'s result for one of the inputs that were given: packed weights, say.

        It is kept with that array until the array is written, for any call that has an equal key.
        So `key` holds all else that the result depends on.
        """
        if not self._inputs:
            raise ContractError("call.derived serves the forward of a class with `derives = True`")
        return derived(self._inputs[index], key, make)
