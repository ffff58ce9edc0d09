"""Print the time of ResNet-18 on one image, in float32 and in int8."""

import timeit

import numpy as np

import ophost as mx
from networks import resnet18
from ophost.contrib.quantization import quantize_model

SHAPE, CALLS, ROUNDS = (1, 3, 224, 224), 10, 9


def random_weights(net, rng):
    """Scaled so that the activations keep their size from layer to layer."""
    arguments, _, states = net.infer_shape(data=SHAPE)
    names, weights = net.list_arguments() + net.list_auxiliary_states(), {}
    for name, shape in zip(names[1:], (arguments + states)[1:], strict=True):
        if name.endswith(("gamma", "var")):
            weights[name] = mx.nd.array(rng.uniform(0.8, 1.2, shape))
        else:
            spread = np.prod(shape[1:]) ** -0.5 if name.endswith("weight") else 0.1
            weights[name] = mx.nd.array(rng.normal(0, spread, shape))
    return weights


def bound(net, arguments, states, image):
    return net.bind(mx.cpu(), {"data": mx.nd.array(image), **arguments}, aux_states=states)


def main():
    rng, net = np.random.default_rng(0), resnet18(mx)
    weights, images = random_weights(net, rng), rng.normal(size=(4, *SHAPE))
    executors = {"float32": bound(net, weights, weights, images[0])}
    for dtype in ("int8", "auto"):
        options = {"calib_mode": "naive", "calib_data": list(images), "quantized_dtype": dtype}
        executors[dtype] = bound(*quantize_model(net, weights, {}, **options), images[0])
    scores = {name: executor.forward()[0].asnumpy() for name, executor in executors.items()}

    rounds = {name: [] for name in executors}
    for _ in range(ROUNDS):  # in turn, so that a slow spell reaches all alike
        for name, executor in executors.items():
            rounds[name].append(timeit.timeit(executor.forward, number=CALLS) / CALLS)
    times = {name: np.median(each) for name, each in rounds.items()}
    print(f"ResNet-18 {SHAPE}, {mx.get_num_threads()} threads, {mx.current_instruction_set()}")
    for name, seconds in times.items():
        error = np.linalg.norm(scores[name] - scores["float32"]) / np.linalg.norm(scores["float32"])
        speed = times["float32"] / seconds
        print(f"{name:8} {seconds * 1e3:7.2f} ms  {speed:.2f}x  scores off by {error:.1%}")


if __name__ == "__main__":
    main()
