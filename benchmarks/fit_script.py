"""An MXNet-style training script: `python benchmarks/fit_script.py ophost`, or `mxnet`.

It trains a small convolutional network with a CustomOp loss, saves a checkpoint, reloads it and
predicts. Both libraries get the same generated images, first weights and order of batches.
"""

import argparse
import importlib
import tempfile
import time

import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("library", choices=["ophost", "mxnet"])
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--examples", type=int, default=4000)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--optimizer", choices=["sgd", "adam"], default="sgd")
parser.add_argument("--keep", metavar="PREFIX", help="where to leave the checkpoint")
options = parser.parse_args()
mx = importlib.import_module(options.library)

CLASSES, SIDE = 10, 16
SETTINGS = {
    "sgd": {"learning_rate": 0.02, "momentum": 0.9, "wd": 1e-4},
    "adam": {"learning_rate": 0.002, "wd": 1e-4},
}


class SoftmaxLoss(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        scores = in_data[0].asnumpy()
        chances = np.exp(scores - scores.max(axis=1, keepdims=True))
        self.assign(out_data[0], req[0], mx.nd.array(chances / chances.sum(axis=1, keepdims=True)))

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        labels, grad = in_data[1].asnumpy().astype(int), out_data[0].asnumpy()
        grad[np.arange(len(labels)), labels] -= 1
        self.assign(in_grad[0], req[0], mx.nd.array(grad))


@mx.operator.register("softmax_loss")
class SoftmaxLossProp(mx.operator.CustomOpProp):
    def __init__(self):
        super().__init__(need_top_grad=False)

    def list_arguments(self):
        return ["data", "label"]

    def infer_shape(self, in_shape):
        return [in_shape[0], (in_shape[0][0],)], [in_shape[0]], []

    def create_operator(self, ctx, shapes, dtypes):
        return SoftmaxLoss()


class SeededHe(mx.init.Initializer):
    """Draws from NumPy, as the libraries' own random streams differ."""

    def _init_weight(self, name, array):
        rng = np.random.RandomState(list(name.encode()))
        array[:] = rng.normal(0, np.sqrt(2 * array.shape[0] / array.size), array.shape)


def images(count, seed):
    """Each class is a blocky pattern, which is shifted a little and buried in noise."""
    patterns = np.random.RandomState(0).normal(size=(CLASSES, 4, 4))
    patterns = patterns.repeat(SIDE // 4, axis=1).repeat(SIDE // 4, axis=2)
    rng = np.random.RandomState(seed)
    labels, shifts = rng.randint(CLASSES, size=count), rng.randint(-2, 3, size=(count, 2))
    clean = [np.roll(patterns[k], shift, (0, 1)) for k, shift in zip(labels, shifts, strict=True)]
    noisy = 0.5 * np.array(clean) + rng.normal(size=(count, SIDE, SIDE))
    return noisy[:, None].astype(np.float32), labels.astype(np.float32)


def network():
    net = mx.sym.Variable("data")
    for number, filters in enumerate((8, 16)):
        net = mx.sym.Convolution(
            net, kernel=(3, 3), pad=(1, 1), num_filter=filters, name=f"conv{number}"
        )
        net = mx.sym.Activation(net, act_type="relu")
        net = mx.sym.Pooling(net, kernel=(2, 2), stride=(2, 2), pool_type="max")
    net = mx.sym.FullyConnected(mx.sym.Flatten(net), num_hidden=64, name="hidden")
    net = mx.sym.Activation(net, act_type="relu")
    net = mx.sym.FullyConnected(net, num_hidden=CLASSES, name="scores")
    return mx.sym.Custom(net, name="softmax", op_type="softmax_loss")


def main(prefix):
    (x, y), (test_x, test_y) = images(options.examples, 1), images(1000, 2)
    train = mx.io.NDArrayIter(x, y, options.batch_size)
    test = mx.io.NDArrayIter(test_x, test_y, options.batch_size)

    # A falling rate lets the accuracy settle, so that rounding errors do not decide it.
    updates = options.epochs * -(-options.examples // options.batch_size)
    settings = SETTINGS[options.optimizer]
    schedule = mx.lr_scheduler.FactorScheduler(
        max(1, updates // 3), 0.3, base_lr=settings["learning_rate"]
    )

    module, marks = mx.mod.Module(network(), context=mx.cpu()), [time.perf_counter()]
    module.fit(
        train,
        optimizer=options.optimizer,
        optimizer_params=settings | {"lr_scheduler": schedule},
        initializer=SeededHe(),
        epoch_end_callback=lambda *_: marks.append(time.perf_counter()),
        num_epoch=options.epochs,
    )
    module.save_checkpoint(prefix, options.epochs)

    loaded = mx.mod.Module.load(prefix, options.epochs, context=mx.cpu())
    loaded.bind(test.provide_data, test.provide_label, for_training=False)
    accuracy = np.mean(loaded.predict(test).asnumpy().argmax(axis=1) == test_y)
    seconds, epochs = time.perf_counter() - marks[0], np.diff(marks)
    print(
        f"{options.library}: accuracy {accuracy:.4f}, {seconds:.3f} s in all, "
        f"{epochs[0]:.3f} s for the first epoch, {np.median(epochs):.3f} s for the median one"
    )


with tempfile.TemporaryDirectory() as folder:
    main(options.keep or f"{folder}/net")
