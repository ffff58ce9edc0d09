"""What an `ArrayOp` may ask of the host during one forward or backward pass."""

from types import ModuleType
from typing import TYPE_CHECKING, Any

from ophost.array.spec import spec_of
from ophost.errors import ContractError
from ophost.runtime.dtypes import Array, DType, Shape, as_dtype
from ophost.runtime.streams import stream

if TYPE_CHECKING:
    from numpy.random import Generator

    from ophost.contract.array_plan import ArrayPlan


class Call:
    """Given to a `forward` or `backward` that has a keyword-only parameter named `call`."""

    __slots__ = ("_offered", "_plan", "_wanted", "is_train", "will_backward")

    def __init__(
        self, plan: "ArrayPlan", is_train: bool, will_backward: bool, offered: Any, wanted: Any
    ) -> None:
        self._plan, self._offered, self._wanted = plan, offered, wanted
        #: The training mode of the forward pass.
        self.is_train = is_train
        #: If false, forward may return None for its hidden outputs.
        self.will_backward = will_backward

    @property
    def prepared(self) -> Any:
        """What the operator's `prepare` returned for these shapes and dtypes."""
        return self._plan.prepared

    @property
    def in_shapes(self) -> list[Shape]:
        """The shapes of the inputs that were given."""
        return self._plan.in_shapes

    @property
    def in_dtypes(self) -> list[DType]:
        """The dtypes of the inputs that were given, as forward sees them."""
        return self._plan.in_dtypes

    @property
    def out_shapes(self) -> list[Any]:
        """The inferred shapes of the outputs."""
        return self._plan.out_shapes

    @property
    def xp(self) -> ModuleType:
        """The array namespace of the device: NumPy on the CPU."""
        return self._plan.ctx.device.xp

    @property
    def rng(self) -> "Generator":
        """The random stream, which `ophost.random.seed` restarts."""
        return stream()

    def output(self, index: int = 0) -> Array:
        """A buffer for an output, to fill and return. Zeros, unless `writes_everything`."""
        if self._offered is not None and self._offered[index] is not None:
            return self._offered[index]  # type: ignore[no-any-return]
        allocate = self._plan.new_output[index]
        if allocate is None:
            raise ContractError("an output whose shape depends on the values has no buffer")
        return allocate()

    def gradient(self, index: int = 0) -> Array:
        """The same for the gradient of one of the inputs that were given."""
        return self._plan.new_gradient[index]()

    def wants(self, index: int) -> bool:
        """In backward, whether that input's gradient is needed. If not, None may be returned."""
        return bool(self._wanted[index])

    def scratch(self, shape: Shape, dtype: Any) -> Array:
        """An uninitialised array from the device's pool."""
        return spec_of(tuple(map(int, shape)), as_dtype(dtype), self._plan.ctx).empty()
