"""Focal loss (Lin et al., 2017), written with the camelCase interface."""

import numpy as np

import ophost
from ophost import CustomOp, CustomOpProp, Sample

OPHOST_API = 1


class FocalLoss(CustomOp):
    def __init__(self, alpha, gamma):
        self.alpha, self.gamma = alpha, gamma

    def forward(self, is_train, req, in_data, out_data, aux):
        logits, label = in_data[0].asnumpy(), in_data[1].asnumpy()
        self.is_true = label[:, None] == np.arange(logits.shape[1])
        if not self.is_true.any(axis=1).all():
            raise ophost.DataError(f"each label should be a class from 0 to {logits.shape[1] - 1}")
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        self.log_softmax = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
        log_p = self.log_softmax[self.is_true]
        self.assign(out_data[0], req[0], -self.alpha * (-np.expm1(log_p)) ** self.gamma * log_p)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        log_p = self.log_softmax[self.is_true]
        miss = -np.expm1(log_p)
        # log(p) / (1 - p) tends to -1 as the prediction becomes certain.
        ratio = np.divide(log_p, miss, out=np.full_like(miss, -1), where=miss > 0)
        slope = self.alpha * miss**self.gamma * (self.gamma * np.exp(log_p) * ratio - 1)
        weight = slope * out_grad[0].asnumpy()
        self.assign(in_grad[0], req[0], weight[:, None] * (self.is_true - np.exp(self.log_softmax)))


@ophost.register("focal_loss")
class FocalLossProp(CustomOpProp):
    """`-alpha * (1 - p) ** gamma * log(p)` for each row of logits.

    `p` is the softmax probability of the row's label. With `gamma=0` this is cross-entropy.
    """

    non_differentiable = ("label",)

    def __init__(self, alpha=1.0, gamma=2.0):
        super().__init__(needTopGrad=True)
        self.alpha, self.gamma = float(alpha), float(gamma)  # parameters arrive as text

    def listArguments(self):
        return ["data", "label"]

    def listOutputs(self):
        return ["loss"]

    def inferShape(self, in_shape):
        data = in_shape[0]
        if len(data) != 2 or data[1] == 0:
            raise ophost.ShapeError(f"data should be (batch, classes), but is {tuple(data)}")
        return [data, data[:1]], [data[:1]], []

    def declareBackwardDependency(self, out_grad, in_data, out_data):
        return out_grad  # the rest is kept on the operator

    def createOperator(self, ctx, in_shapes, in_dtypes):
        return FocalLoss(self.alpha, self.gamma)

    @classmethod
    def samples(cls, rng):
        logits, label = rng.normal(size=(4, 3)), np.array([0, 2, 1, 2])
        yield Sample("defaults", [logits, label])
        yield Sample("mild", [logits, label], {"alpha": 0.25, "gamma": 0.5})
        yield Sample("no such class", [logits, label + 1], raises=ophost.DataError)
