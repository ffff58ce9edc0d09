"""Train a small CNN on scikit-learn's digits, with a loss that came from `pip install`.

Needs the plugin in examples/ophost-focal. Exits with status 1 below 97% held-out accuracy.
"""

import sys
import time

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits

import ophost as mx
from ophost import autograd, nd
from ophost.testing import check_op

EPOCHS, BATCH, HELD_OUT, GOAL = 20, 32, 360, 0.97
SHAPES = {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "dense": (10, 32 * 4 * 4)}


def initial_weights(rng):
    weights = {}
    for layer, shape in SHAPES.items():
        weights[layer] = nd.array(rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape))
        weights[f"{layer}_bias"] = nd.zeros(shape[0])
    for weight in weights.values():
        weight.attach_grad()
    return weights


def network(x, weights):
    for layer in ("conv1", "conv2"):
        weight, bias = weights[layer], weights[f"{layer}_bias"]
        x = nd.Convolution(x, weight, bias, kernel=(3, 3), pad=(1, 1), num_filter=len(bias))
        x = nd.Activation(x, act_type="relu")
    x = nd.Pooling(x, kernel=(2, 2), stride=(2, 2), pool_type="max")
    return nd.FullyConnected(x, weights["dense"], weights["dense_bias"], num_hidden=10)


def train(weights, images, labels, rng):
    moments = {name: (nd.zeros(w.shape), nd.zeros(w.shape)) for name, w in weights.items()}
    for epoch in track(range(EPOCHS), description="Training"):
        rate = 2e-3 * (1 - epoch / EPOCHS)
        for rows in np.array_split(rng.permutation(len(images)), len(images) // BATCH):
            with autograd.record():
                logits = network(nd.array(images[rows]), weights)
                loss = nd.focal_loss(logits, nd.array(labels[rows]), gamma=2).mean()
            loss.backward()
            for name, weight in weights.items():
                nd.adam_update(weight, weight.grad, *moments[name], lr=rate, out=weight)


def main():
    start = time.perf_counter()
    check_op("focal_loss")
    print(f"focal_loss, from {mx.current_host().describe('focal_loss').provider}, passes check_op")

    digits, rng = load_digits(), np.random.default_rng(0)
    order = rng.permutation(len(digits.images))
    images, labels = digits.images[order, None] / 16, digits.target[order]
    weights = initial_weights(rng)
    train(weights, images[HELD_OUT:], labels[HELD_OUT:], rng)

    guesses = network(nd.array(images[:HELD_OUT]), weights).asnumpy().argmax(axis=1)
    accuracy = np.mean(guesses == labels[:HELD_OUT])
    seconds = time.perf_counter() - start
    print(f"Accuracy on {HELD_OUT} held-out images: {accuracy:.1%}, in {seconds:.1f} s")
    return 0 if accuracy >= GOAL else 1


if __name__ == "__main__":
    sys.exit(main())
