"""What a bridge to another array library needs: the host's operators on plain NumPy arrays.

`mirror` makes a namespace like `nd` round a callback. `arrange` sorts one call's arguments into
inputs and a `Recipe`; `SymbolRecipe` is the same for a whole graph. `Recipe.prepare` gives, for
some shapes and dtypes, a `Prepared`, which describes the outputs and runs forward and backward.

>>> import numpy as np
>>> recipe, inputs = arrange("square", (np.array([3.0]),), {}, (np.ndarray,))
>>> square = recipe.prepare(tuple((x.shape, x.dtype) for x in inputs))
>>> outputs, state = square.forward(inputs, False, [True])
>>> square.backward(state, [np.ones(1)], square.needed(inputs, outputs), [True], False)
[array([6.])]
"""

from ophost.bridge.calls import arrange, mirror
from ophost.bridge.prepared import Prepared, checksum
from ophost.bridge.recipes import OperatorRecipe, Recipe, SymbolRecipe
from ophost.bridge.seeding import Seeded

__all__ = [
    "OperatorRecipe",
    "Prepared",
    "Recipe",
    "Seeded",
    "SymbolRecipe",
    "arrange",
    "checksum",
    "mirror",
]
