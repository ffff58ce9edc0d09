"""Calls under torch.func."""

import pytest
import torch
from ophost_torch import ops
from torch import func

import ophost


def test_grad_of_a_square_at_three():
    assert func.grad(lambda x: ops.sq(x).sum())(torch.tensor(3.0)) == 6


@pytest.mark.parametrize(
    ("op_type", "reference"),
    [("cube", lambda x: x**3), ("exp_of_double", lambda x: (2 * x).exp())],
)
@pytest.mark.parametrize(
    "transform",
    [
        func.jacrev,
        lambda f: func.vmap(f, in_dims=1),
        lambda f: func.vmap(func.vmap(lambda x: f(x[None]))),
        lambda f: func.vmap(func.grad(lambda x: f(x).sum())),
        lambda f: func.grad(lambda x: func.vmap(f)(x).sum()),
    ],
)
def test_transforms_agree_with_pytorch(op_type, reference, transform):
    x = torch.randn(2, 3)
    found = transform(lambda x: ops.Custom(x, op_type=op_type))(x)
    torch.testing.assert_close(found, transform(reference)(x))


def test_autograd_reaches_through_vmap():
    x = torch.randn(2, 3, requires_grad=True)
    func.vmap(ops.cube)(x).sum().backward()
    torch.testing.assert_close(x.grad, 3 * x**2)


def test_a_classic_operator_is_replayed_with_its_seed_and_old_state():
    count = torch.zeros(1)
    y, pull_back = func.vjp(lambda x: ops.noisy(x, count), torch.ones(5))
    torch.testing.assert_close(pull_back(torch.ones(5))[0], y)
    assert count == 1


@pytest.mark.parametrize("op_type", ["sq", "cube", "exp_of_double"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x: func.jvp(f, (x,), (x,)),
        func.jacfwd,
        func.hessian,
        lambda f: func.grad(func.grad(f)),
    ],
)
def test_forward_mode_and_second_derivatives_are_refused(op_type, transform):
    with pytest.raises(ophost.GradientError, match=op_type):
        transform(lambda x: (ops.Custom(x, op_type=op_type) + x**3).sum())(torch.tensor(3.0))


def test_each_sample_draws_its_own_mask_and_keeps_it_for_backward():
    def total(x):
        y = ops.Dropout(x)
        return y.sum(), y

    grads, ys = func.vmap(func.grad(total, has_aux=True))(torch.ones(2, 64))
    assert torch.equal(grads, ys) and not torch.equal(*ys)
