"""A gradient is right, or it is an error."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ophost
from ophost import autograd, nd
from support import gradient_of, listed, variable


def test_modes_nest_and_are_per_thread():
    modes = lambda: (autograd.is_recording(), autograd.is_training())  # noqa: E731
    with autograd.record(), ThreadPoolExecutor(1) as other:
        assert modes() == (True, True) and other.submit(modes).result() == (False, False)
        with autograd.predict_mode():
            assert modes() == (True, False)
        with autograd.pause(), autograd.train_mode():
            assert modes() == (False, True)
    assert modes() == (False, False)


@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda x: x * x + x, [3, 5, 7]),
        (lambda x: x * x.detach(), [1, 2, 3]),
        (lambda x: x[1] * 2, [0, 2, 0]),
        (lambda x: x[::-2], [1, 0, 1]),
        (lambda x: x[nd.array([0, 0, 2])], [2, 0, 1]),
        (lambda x: x.reshape(3, 1) * x.copy(), [12, 12, 12]),
        (lambda x: x.astype("float64") * 2, [2, 2, 2]),
        (lambda x: x.as_in_context(ophost.cpu(1)) * 2, [2, 2, 2]),
        (lambda x: np.arange(3) * x, [0, 1, 2]),
        (lambda x: x, [1, 1, 1]),
        (lambda x: copy.copy(x) * copy.deepcopy(x), [2, 4, 6]),
        (lambda x: x * np.size(x) + np.ones_like(x), [3, 3, 3]),
    ],
)
def test_gradients(function, expected):
    assert gradient_of(function, [1, 2, 3]) == expected


def test_in_place_changes_while_recording():
    def accumulate(x):
        total = nd.zeros(2)
        total += x
        total *= x
        total[0] = x[1] * 10
        return total

    assert gradient_of(accumulate, [2, 3]) == [0, 16]


def test_in_place_changes_that_would_mislead_the_tape_are_refused():
    x, base = variable([1, 2]), nd.zeros((2, 2))
    with autograd.record():
        for change in (
            lambda: x.__iadd__(1),
            lambda: base[0].__iadd__(x),
            lambda: nd.zeros(2).__setitem__([0, 0], x),
        ):
            with pytest.raises(ophost.GradientError):
                change()
    assert listed(x) == [1, 2] and not base.asnumpy().any()


@pytest.mark.parametrize(
    "leave",
    [
        *(np.exp, np.asarray, np.sum, np.from_dlpack, nd.array),
        lambda x: nd.array([x, x]),
        lambda x: nd.zeros((1, 1)).__setitem__(..., [x]),
        lambda x: nd.negative(x, out=np.zeros(1, "float32")),
        lambda x: type("First", (autograd.Function,), {"forward": lambda _, xs: xs[0]})()([x]),
    ],
)
def test_numpy_does_not_lose_a_gradient_silently(leave):
    x = variable([1])
    with autograd.record(), pytest.raises(ophost.GradientError, match="lose its gradient"):
        leave(x)
    leave(x)


def test_write_replaces_an_old_gradient_even_with_zeros():
    x = variable([1])
    handle = x.grad
    for function, expected in ((lambda: x * 3, [3]), (lambda: x > 0, [0])):
        with autograd.record():
            y = function()
        y.backward()
        assert listed(handle) == expected


def test_head_gradients_and_retain_graph():
    x = variable([1, 2], "add")
    with autograd.record():
        y = x * x
    y.backward(nd.array([1, 10]), retain_graph=True)
    with pytest.raises(ophost.ShapeError, match="head gradient"):
        y.backward(nd.ones(3))
    y.backward()
    assert listed(x.grad) == [4, 44]
    with pytest.raises(ophost.GradientError, match="retain_graph"):
        y.backward()


def test_backward_of_something_unrecorded():
    with pytest.raises(ophost.GradientError, match="not recorded"):
        (variable([1]) * 2).backward()
    assert variable([1], "null").grad is None


def test_grad_returns_gradients_and_changes_none():
    x, w, unused = variable([3]), variable([5]), variable([0])
    with autograd.record():
        middle = x * w
        y = middle * middle
    assert [listed(g) for g in autograd.grad(y, [x, middle], retain_graph=True)] == [[150], [30]]
    assert listed(x.grad) == listed(w.grad) == [0]
    with pytest.raises(ophost.GradientError, match="second-order"):
        autograd.grad(y, x, create_graph=True)
    with pytest.raises(ophost.GradientError, match="not used"):
        autograd.grad(y, unused)


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(50_000):
            x = x + 1
        return x

    assert gradient_of(chain, [0]) == [1]


class Square(autograd.Function):
    def forward(self, x):
        self.save_for_backward(x)
        return x * x

    def backward(self, grad):
        return 2 * self.saved_tensors[0] * grad


def test_function():
    assert gradient_of(lambda x: Square()(Square()(x)), [2]) == [32]
    x, square = variable([3]), Square()
    with autograd.record():
        y = square(x)
        with pytest.raises(ophost.GradientError, match="Make a new one"):
            square(x)
    with pytest.raises(ophost.GradientError, match="Make a new one"):
        square(x + 1)
    x[:] = 10
    with pytest.raises(ophost.GradientError, match="overwritten"):
        y.backward()


def test_threads_that_share_a_weight_lose_no_gradient():
    weight = variable(np.zeros(200_000), "add")

    def work(_):
        with autograd.record():
            y = weight.reshape(-1)
        y.backward()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(400)))
    assert (weight.grad.asnumpy() == 400).all()


def test_threads_record_side_by_side():
    def work(seed):
        return all(gradient_of(lambda x: x * x, [seed + i]) == [2 * (seed + i)] for i in range(100))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(0, 4000, 1000)))
