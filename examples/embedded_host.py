"""A service with a Host of its own: it picks its plugins, and no other code can change them."""

import numpy as np

import ophost

host = ophost.Host(plugins=["ophost-nn"])


@host.register("standardize")
class Standardize(ophost.ArrayOp):
    """Shift and scale each row to mean 0 and variance 1."""

    eps: float = 1e-5

    def forward(self, data):
        centred = data - data.mean(axis=-1, keepdims=True)
        return centred / np.sqrt(centred.var(axis=-1, keepdims=True) + self.eps)


def handle(op_type, values, **params):
    """Answer one request. NumPy arrays go in and come out."""
    try:
        return host.nd.Custom(np.array(values, np.float32), op_type=op_type, **params).tolist()
    except ophost.OphostError as error:
        return f"refused: {error}"


if __name__ == "__main__":
    print(len(host.operators()), "operators; failed plugins:", host.failures)
    described = host.describe("standardize")
    print(described.name, described.arguments, list(described.parameters), described.doc)
    print(handle("standardize", [1, 3], eps="0"))
    print(handle("Pooling", [[[1, 5, 2, 3]]], kernel="(2,)", stride="(2,)"))
    print(handle("Pooling", [[[1, 5, 2, 3]]], kernel="(9,)"))
    print(handle("box_nms", [[0, 1, 0, 0, 1, 1]]))  # of a family that this host did not load
