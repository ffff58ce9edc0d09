"""Train the digits network with focal loss and SyncBatchNorm, on one process or on several.

    python examples/train_digits_on_ranks.py
    mpiexec -n 2 python examples/train_digits_on_ranks.py

Needs the plugins examples/ophost-focal and plugins/ophost-mpi. Exits with status 1 below 97%
held-out accuracy.
"""

import sys

import numpy as np
from sklearn.datasets import load_digits

import ophost as mx
from ophost import sym

EPOCHS, BATCH, HELD_OUT, GOAL = 10, 64, 360, 0.97


def network():
    """Two outputs: the classes' scores for the metric, and the loss."""
    net = sym.Variable("data")
    for layer, filters in (("conv1", 16), ("conv2", 32)):
        net = sym.Convolution(net, kernel=(3, 3), pad=(1, 1), num_filter=filters, name=layer)
        net = sym.contrib.SyncBatchNorm(net, key=layer, fix_gamma=False, name=f"{layer}_norm")
        net = sym.Activation(net, act_type="relu")
    net = sym.Pooling(net, kernel=(2, 2), stride=(2, 2), pool_type="max")
    scores = sym.FullyConnected(net, num_hidden=10, name="dense")
    loss = sym.focal_loss(scores, sym.Variable("label"), gamma=2)
    return sym.Group([sym.BlockGrad(scores, name="scores"), sym.MakeLoss(loss)])


def main():
    kv = mx.kv.create("dist_sync")  # without mpiexec, it has one rank
    mx.random.seed(0)
    np.random.seed(kv.rank)
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.images))
    images, labels = digits.images[order, None] / 16, digits.target[order]
    own_part = mx.io.NDArrayIter(
        images[HELD_OUT:],
        labels[HELD_OUT:],
        batch_size=max(BATCH // kv.num_workers, 1),
        shuffle=True,
        label_name="label",
        num_parts=kv.num_workers,
        part_index=kv.rank,
    )

    metric = mx.metric.Accuracy(output_names=["scores_output"], label_names=["label"])
    module = mx.mod.Module(network(), label_names=["label"])
    module.fit(
        own_part,
        eval_metric=metric,
        kvstore=kv,
        optimizer="adam",
        optimizer_params={"learning_rate": 2e-3},
        initializer=mx.init.Xavier(),
        num_epoch=EPOCHS,
    )
    if kv.rank > 0:  # all ranks have the same weights, and scoring needs no other
        return 0
    held_out = mx.io.NDArrayIter(images[:HELD_OUT], labels[:HELD_OUT], BATCH, label_name="label")
    [(_, accuracy)] = module.score(held_out, metric)
    print(f"Accuracy on {HELD_OUT} held-out images: {accuracy:.1%}, ranks: {kv.num_workers}")
    return 0 if accuracy >= GOAL else 1


if __name__ == "__main__":
    sys.exit(main())
