"""The formula that `@ophost.elementwise` compiles, as NumPy evaluates it."""

import math

import numpy as np


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def forms(row, library, folder):
    if row.op == "gelu":
        (data,) = row.inputs()
        yield library, lambda: gelu(data), lambda result: [result]
