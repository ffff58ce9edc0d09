"""The inputs that the layers with a weight and an optional bias have in common."""

from typing import TYPE_CHECKING, Any

from ophost import FLOATS, ArrayOp, Shape


class BiasedLayer(ArrayOp):
    """Each subclass declares the field `no_bias` itself, at its place in MXNet's order."""

    if TYPE_CHECKING:
        no_bias: bool

    arguments = ("data", "weight", "bias")
    dtypes = FLOATS
    widens_float16 = True
    writes_everything = True

    def list_arguments(self) -> list[str]:
        return list(self.arguments[: 2 if self.no_bias else 3])

    def inferred(self, data: Shape, weight: Shape, biases: int, output: Shape) -> Any:
        """What `infer_shape` returns."""
        return [data, weight] if self.no_bias else [data, weight, (biases,)], [output], []
