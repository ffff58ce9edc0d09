"""What the operators that work along the last axis ask of their data."""

from ophost import Shape, ShapeError


def row_length(data: Shape) -> int:
    """The extent of the last axis."""
    if len(data) not in (2, 4):
        raise ShapeError(f"data should have 2 or 4 axes, but is {data}")
    return data[-1]
