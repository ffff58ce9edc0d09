"""Whatever the values, shapes and parameters, a box operator gives a result or an OphostError."""

import numpy as np
import pytest

from ophost import OphostError, autograd, nd

NASTY = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e19, 2.0**31, 1e-42, 0, -1]


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.share = self.pick(0, 0.01, 0.3, 1)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def extents(self, count):
        return [self.pick(0, 1, 1, 2, 3, 3, 7) for _ in range(count)]

    def many(self):
        return self.pick(0, 1, 17, 60, 700)

    def array(self, *shape, scale=1):
        values = self.rng.random(shape) * scale
        spoilt = self.rng.random(shape) < self.share
        return np.where(spoilt, self.rng.choice(NASTY, shape), values).astype(np.float32)

    def number(self):
        return self.pick(*NASTY, 1e300) if self.rng.random() < 0.3 else self.rng.random()

    def numbers(self, count):
        return tuple(self.number() for _ in range(count))

    def limit(self):
        return self.pick(-1, -1, -(2**63), 0, 1, 50, 2**63 - 1)

    def flag(self):
        return self.pick(False, True)

    def format(self):
        return self.pick("corner", "center")


def box_iou(draw):
    nd.contrib.box_iou(draw.array(draw.many(), 4), draw.array(draw.many(), 4), draw.format())


def box_nms(draw):
    rows = nd.array(draw.array(*draw.extents(1), draw.many(), 6))
    rows.attach_grad()
    columns = 2, 1, draw.pick(-1, 0, 0, 6)
    options = draw.limit(), draw.flag(), draw.format(), draw.format()
    with autograd.record():
        out = nd.contrib.box_nms(rows, *draw.numbers(2), draw.limit(), *columns, *options)
    out.backward()


def bipartite_matching(draw):
    scores = draw.array(*draw.extents(1), draw.many(), draw.many())
    nd.contrib.bipartite_matching(scores, draw.flag(), draw.number(), draw.limit())


def box_encode(draw):
    images, count, refs = draw.extents(3)
    choices = draw.array(images, count), draw.array(images, count, scale=refs)
    boxes = draw.array(images, count, 4), draw.array(images, refs, 4)
    nd.contrib.box_encode(*choices, *boxes, draw.array(4), draw.array(4))


def box_decode(draw):
    (images,), count = draw.extents(1), draw.many()
    inputs = draw.array(images, count, 4), draw.array(draw.pick(1, images), count, 4)
    nd.contrib.box_decode(*inputs, *draw.numbers(5), draw.format())


def multibox_prior(draw):
    sizes, ratios = (draw.numbers(count) for count in draw.extents(2))
    nd.contrib.MultiBoxPrior(
        draw.array(*draw.extents(4)), sizes, ratios, draw.flag(), draw.numbers(2)
    )


def multibox_target(draw):
    (images, truths, classes), count = draw.extents(3), draw.many()
    anchors, label = np.sort(draw.array(1, count, 4)), draw.array(images, truths, 5)
    label[..., 1:].sort()
    params = *draw.numbers(4), draw.pick(0, 9, 2**63 - 1), draw.numbers(4)
    nd.contrib.MultiBoxTarget(anchors, label, draw.array(images, classes, count), *params)


def multibox_detection(draw):
    (images, classes), count = draw.extents(2), draw.many()
    inputs = draw.array(images, classes, count), draw.array(images, 4 * count)
    params = draw.flag(), draw.number(), draw.pick(-1, 0, 2), draw.number(), draw.flag()
    anchors = np.sort(draw.array(1, count, 4))
    nd.contrib.MultiBoxDetection(*inputs, anchors, *params, draw.numbers(4), draw.limit())


def multi_proposal(draw):
    images, height, width = draw.extents(3)
    maps = [draw.array(images, channels, 3 * height, 3 * width) for channels in (4, 8)]
    info = draw.pick(np.tile([300, 300, 1], (images, 1)), draw.array(images, 3, scale=99))
    sifting = draw.limit(), draw.pick(1, 300, 2**62), draw.number(), draw.limit()
    anchors = draw.numbers(2), draw.numbers(1), draw.pick(1, 16, 2**63 - 1)
    found = nd.contrib.MultiProposal(*maps, info, *sifting, *anchors, False, draw.flag())
    assert np.isfinite(found).all()


@pytest.mark.parametrize(
    "attempt",
    [
        box_iou,
        box_nms,
        bipartite_matching,
        box_encode,
        box_decode,
        multibox_prior,
        multibox_target,
        multibox_detection,
        multi_proposal,
    ],
)
def test_a_result_or_a_clear_error(attempt):
    refusals = 0
    for seed in range(300):
        try:
            attempt(Draw(seed))
        except OphostError:
            refusals += 1
    assert refusals < 250  # or the kernels were hardly reached
