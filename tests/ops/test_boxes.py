"""Overlap, suppression, matching and coding of boxes, against plain NumPy and worked answers."""

import tracemalloc

import numpy as np
import pytest

import ophost
from ophost import autograd, nd
from ophost_ops.vision.boxes.base import LIBRARIES, layout_of

contrib = nd.contrib
both_floats = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def random_boxes(rng, shape, extent=1.0, sizes=(0.05, 0.4)):
    low = rng.uniform(0, extent, (*shape, 2))
    return np.concatenate([low, low + rng.uniform(*sizes, (*shape, 2))], axis=-1)


def scored(rng, boxes, classes=1):
    shape = (*boxes.shape[:-1], 1)
    return np.concatenate([rng.integers(0, classes, shape), rng.random(shape), boxes], axis=-1)


def overlaps(a, b, pad=0):
    a = a[..., None, :]
    sides = np.minimum(a[..., 2:], b[:, 2:]) - np.maximum(a[..., :2], b[:, :2]) + pad
    shared = sides.clip(0).prod(-1)
    areas = [(each[..., 2:] - each[..., :2] + pad).clip(0).prod(-1) for each in (a, b)]
    with np.errstate(invalid="ignore"):
        return shared / (areas[0] + areas[1] - shared)


def survivors(boxes, classes, threshold, pad=0, beats=np.greater):
    alive = np.ones(len(boxes), bool)
    for i in range(len(boxes)):
        if alive[i]:
            close = beats(overlaps(boxes[i], boxes[i + 1 :], pad), np.float32(threshold))
            alive[i + 1 :] &= ~(close & (classes[i + 1 :] == classes[i]))
    return alive


def falling(scores):
    return np.argsort(-scores, kind="stable")


def reference_nms(rows, threshold, topk=None):
    ranked = rows[falling(rows[:, 1])]
    ranked = ranked[ranked[:, 1] > 0][:topk]
    kept = ranked[survivors(ranked[:, 2:], ranked[:, 0], threshold)]
    return np.vstack([kept, np.full((len(rows) - len(kept), 6), -1)])


def reference_matching(scores, floor, topk=None):
    rows, columns = np.full(scores.shape[0], -1), np.full(scores.shape[1], -1)
    for row, column in zip(*np.unravel_index(falling(scores.ravel()), scores.shape), strict=True):
        is_free = rows[row] < 0 and columns[column] < 0
        if is_free and scores[row, column] > floor and (rows >= 0).sum() != topk:
            rows[row], columns[column] = column, row
    return rows, columns


def encoded(boxes, anchors):
    sizes, anchor_sizes = (each[..., 2:] - each[..., :2] for each in (boxes, anchors))
    shifts = (boxes[..., :2] + sizes / 2 - anchors[..., :2] - anchor_sizes / 2) / anchor_sizes
    return np.concatenate([shifts, np.log(sizes / anchor_sizes)], axis=-1)


def decoded(offsets, anchors, pad=0):
    sizes = anchors[..., 2:] - anchors[..., :2] + pad
    centers = (anchors[..., :2] + anchors[..., 2:]) / 2 + offsets[..., :2] * sizes
    halves = (np.exp(offsets[..., 2:]) * sizes - pad) / 2
    return np.concatenate([centers - halves, centers + halves], axis=-1)


@both_floats
@pytest.mark.parametrize("count", [0, 1, 48, 49, 700, 5000])
def test_ranking_is_a_stable_sort(rng, dtype, count):
    extremes = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-42, -1e38]
    for scores in (
        rng.random(count),
        rng.normal(size=count).round(1),
        np.exp(rng.normal(size=count) * 9),
        rng.choice(extremes, count),
        np.ones(count),
    ):
        scores = scores.astype(dtype)
        expected = falling(scores)[: (scores > -1).sum()]
        rows = np.zeros((count, 6), dtype)  # empty boxes, which never suppress each other
        rows[:, 0], rows[:, 1] = np.arange(count), scores
        for limit in (0, 1, count // 7, count):
            ranked = contrib.box_nms(rows, valid_thresh=-1, topk=limit)[:, 0]
            assert ranked[ranked >= 0].tolist() == expected[:limit].tolist()


def awkward_scene(rng, kind, count):
    """Boxes that are as crowded whatever their count, of which some are then made awkward."""
    boxes = random_boxes(rng, (count,), extent=count**0.5, sizes=(0.5, 2))
    outliers = {
        "huge": [-1e15, -1e15, 1e15, 1e15],
        "remote": [1e15, 1e15, 2e15, 2e15],
        "long": [-1e20, 0, 1e20, 1],
        "tiny": [0, 0, 1e-18, 1e-18],
        "infinite": [-np.inf, 0, np.inf, 1],
        "nan": [0, np.nan, 1, 1],
    }
    if kind in outliers:
        boxes[0] = outliers[kind]
    elif kind == "every outlier":
        boxes[::10] = rng.choice(list(outliers.values()), len(boxes[::10]))
    elif kind == "two crowds":
        boxes[::2] += 1e6
    elif kind == "three scales":
        boxes[::3] *= 1e-18
        boxes[1::3] *= 1e9
    elif kind == "one line":
        boxes += np.outer(np.arange(count), [1, 0, 1, 0]) - boxes[:, [0, 1, 0, 1]]
    rows = scored(rng, boxes).astype(np.float32)
    if kind == "one pile of classes":
        rows[:, 0], rows[:, 2:] = np.arange(count), [0, 0, 1, 1]
    return rows


@pytest.mark.parametrize("threshold", [0, 0.5, 0.9])
@pytest.mark.parametrize(
    "kind",
    [
        *("plain", "huge", "remote", "long", "tiny", "infinite", "nan", "every outlier"),
        *("two crowds", "three scales", "one line", "one pile of classes"),
    ],
)
def test_no_box_makes_suppression_quadratic(rng, kind, threshold):
    rows = awkward_scene(rng, kind, 600)
    with np.errstate(all="ignore"):
        expected = reference_nms(rows, threshold)
    found = contrib.box_nms(rows, overlap_thresh=threshold, id_index=0)
    assert np.array_equal(found, expected, equal_nan=True)

    count, comparisons = 40_000, np.zeros(1, np.int64)
    rows = awkward_scene(rng, kind, count)
    layout = layout_of(1, count, 6, 2, 1, 0, count, -1, False, False, False)
    LIBRARIES[rows.dtype].nms(rows, np.empty_like(rows), None, comparisons, layout, threshold, 0)
    assert 0 < comparisons[0] < 400 * count  # all pairs would be 20,000 for each box


@both_floats
@pytest.mark.parametrize("rows, columns", [(1, 1), (257, 23), (3, 24), (33, 1031)])
def test_iou(rng, dtype, rows, columns):
    lhs, rhs = (random_boxes(rng, (count,)).astype(dtype) for count in (rows, columns))
    assert np.array_equal(contrib.box_iou(lhs, rhs), overlaps(lhs, rhs))


def test_boxes_without_area_overlap_nothing():
    boxes = np.float32([[1, 1, 1, 1], [2, 2, 0, 0], [0, 0, np.nan, 1]])
    assert not contrib.box_iou(boxes, boxes).any()


@both_floats
@pytest.mark.parametrize("threshold", [-0.5, 0, 0.05, 0.3, 0.5, 0.8, 1])
def test_nms_finds_every_overlap_in_its_grid(rng, dtype, threshold):
    mixed = random_boxes(rng, (900,), 800, (1, 2))
    mixed[:, 2:] += np.exp(rng.uniform(0, 6, (900, 2)))
    # Whole numbers give ties of scores and of overlaps, and boxes without area.
    coarse = scored(rng, random_boxes(rng, (1100,), 25, (0, 4)).round(), classes=2)
    coarse[:, 1] = coarse[:, 1].round(1)
    far = random_boxes(rng, (600,), 60, (1, 8)) + 2**23
    for rows in (scored(rng, mixed), coarse, scored(rng, far)):
        rows = rows.astype(dtype)
        found = contrib.box_nms(rows, threshold, id_index=0)
        assert np.array_equal(found, reference_nms(rows, threshold))


@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.7])
def test_nms_reaches_a_long_box_from_a_short_one_at_its_end(rng, threshold):
    short = random_boxes(rng, (1000,), 300, (5, 6))
    long = short.copy()
    long[:, 2] = short[:, 0] + (short[:, 2] - short[:, 0]) / (threshold * 1.001)
    rows = scored(rng, np.vstack([short, long])).astype(np.float32)
    found = contrib.box_nms(rows, threshold, id_index=0)
    assert np.array_equal(found, reference_nms(rows, threshold))


@pytest.mark.parametrize("topk", [0, 1, 17, 400, 10**6])
def test_nms_takes_the_top_before_it_suppresses(rng, topk):
    rows = scored(rng, random_boxes(rng, (999,)), classes=3).astype(np.float32)
    found = contrib.box_nms(rows, topk=topk, id_index=0)
    assert np.array_equal(found, reference_nms(rows, 0.5, topk))


def test_an_overlap_equal_to_the_threshold_suppresses_only_detections():
    boxes = np.float32([[0, 0, 1, 1], [0, 0, 1, 0.5]])
    rows = np.hstack([np.float32([[0, 0.75], [0, 0.5]]), boxes])
    assert np.array_equal(contrib.box_nms(rows, 0.5), rows)
    scores = np.float32([[[0, 0], [0.75, 0.5]]])
    found = contrib.MultiBoxDetection(scores, np.zeros((1, 8)), boxes[None], nms_threshold=0.5)
    assert found.tolist() == [[[0, 0.75, 0, 0, 1, 1], [-1, 0.5, 0, 0, 1, 0.5]]]


@pytest.mark.parametrize("dtype, kept", [(np.float32, 2), (np.float64, 1)])
def test_the_threshold_is_a_float32_as_in_mxnet(dtype, kept):
    rows = np.array([[0, 2, 0, 0, 10, 1], [0, 1, 0, 0, 7, 1]], dtype)
    assert (contrib.box_nms(rows, 0.7)[:, 1] > 0).sum() == kept


def test_nms_drops_zero_and_nan_scores_and_prefers_the_earlier_of_equals():
    rows = np.float32([[n, score, 0, 0, 1, 1] for n, score in enumerate([0, np.nan, 0.5, 0.5])])
    assert contrib.box_nms(rows)[:, 0].tolist() == [2, -1, -1, -1]


def test_nms_keeps_images_apart():
    rows = np.float32([[[0, 0.5, 0, 0, 1, 1]], [[0, 0.9, 0, 0, 1, 1]]])
    assert np.array_equal(contrib.box_nms(rows, id_index=0, force_suppress=True), rows)


def test_nms_of_nothing():
    assert contrib.box_non_maximum_suppression(np.zeros((1, 0, 6))).shape == (1, 0, 6)


def test_nms_converts_every_survivor_and_its_gradient():
    rows = nd.array([[0, 1, 9, 9, 10, 10], [0, 2, -4, 0, 2, 2]])
    rows.attach_grad()
    with autograd.record():
        out = contrib.box_nms(rows, topk=1, out_format="center")
    out.backward()
    assert out.asnumpy()[0].tolist() == [0, 2, -1, 1, 6, 2]
    assert rows.grad.asnumpy().tolist() == [[0] * 6, [1, 1, -0.5, -0.5, 1.5, 1.5]]


def test_nms_of_200000_boxes_needs_memory_only_in_proportion(rng):
    rows = scored(rng, random_boxes(rng, (100_000,), 1, (1, 2)))
    rows[:, 2:] += 4 * np.tile(np.indices((400, 250)).reshape(2, -1).T, 2)
    rows = np.vstack([rows, rows]).astype(np.float32)  # disjoint boxes, each of them twice
    contrib.box_nms(rows[:9])
    ophost.cpu().empty_cache()  # or the result may take an idle block, which is not traced
    tracemalloc.start()
    try:
        found = contrib.box_nms(rows, valid_thresh=-1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (found[:, 0] == 0).sum() == 100_000
    assert rows.nbytes < peak < 8 * rows.nbytes


@both_floats
@pytest.mark.parametrize("shape", [(1, 1), (70, 9), (9, 70), (61, 61)])
@pytest.mark.parametrize("topk", [None, 4])
def test_matching(rng, dtype, shape, topk):
    everyone_agrees = np.outer(rng.random(shape[0]), rng.random(shape[1]))
    with_ties = np.where(rng.random(shape) < 0.1, np.nan, rng.integers(0, 5, shape) / 4)
    for scores in (rng.random(shape), everyone_agrees, with_ties):
        scores = scores.astype(dtype)
        expected = [each.tolist() for each in reference_matching(scores, 0.25, topk)]
        high = contrib.bipartite_matching(scores, threshold=0.25, topk=topk)
        low = contrib.bipartite_matching(-scores, is_ascend=True, threshold=-0.25, topk=topk)
        assert [each.tolist() for each in high] == [each.tolist() for each in low] == expected


@both_floats
@pytest.mark.parametrize("count", [1, 13, 1027])
def test_encoding_and_decoding(rng, dtype, count):
    anchors, refs = (random_boxes(rng, (2, n)).astype(dtype) for n in (count, 5))
    samples, matches = rng.integers(-1, 2, (2, count)), rng.integers(0, 5, (2, count))
    means, stds = rng.normal(size=4), rng.uniform(0.5, 1, 4)
    matched, positive = np.take_along_axis(refs, matches[..., None], 1), samples[..., None] > 0
    offsets = encoded(matched, anchors)
    matches[samples <= 0] = -1
    targets, mask = contrib.box_encode(samples, matches, anchors, refs, means, stds)
    np.testing.assert_allclose(targets, (offsets - means) / stds * positive, atol=1e-4)
    assert np.array_equal(mask, np.broadcast_to(positive, mask.shape))
    boxes = contrib.box_decode((offsets / stds).astype(dtype), anchors, *stds, format="corner")
    np.testing.assert_allclose(boxes, matched, atol=1e-5)


@pytest.mark.parametrize("match", [2, 1e30, -1, np.nan])
def test_encoding_refuses_a_match_outside_refs(match):
    anchors, refs, ones = np.ones((1, 1, 4)), np.ones((1, 2, 4)), np.ones(4)
    with pytest.raises(ophost.BoundsError, match="2 boxes of refs"):
        contrib.box_encode(np.ones((1, 1)), np.full((1, 1), match), anchors, refs, ones, ones)


def test_priors_are_narrowed_by_the_shape_of_the_map():
    found = nd.MultiBoxPrior(np.zeros((1, 1, 1, 2)), sizes=(0.5, 0.25), ratios=(1, 4))
    assert found.shape == (1, 6, 4)
    assert found[0, [0, 2]].tolist() == [[0.125, 0.25, 0.375, 0.75], [0, 0.375, 0.5, 0.625]]


def test_priors_on_a_wide_map():
    found = contrib.MultiBoxPrior(np.zeros((1, 1, 3, 37), np.float32), [0.5], clip=True)
    y, x = (np.indices((3, 37)).reshape(2, -1) + 0.5) / [[3], [37]]
    half = 0.25 * 3 / 37
    expected = np.stack([x - half, y - 0.25, x + half, y + 0.25], axis=1).clip(0, 1)
    np.testing.assert_allclose(found[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    "label, classes",
    [([2, 0, 0, 0.5, 0.5], [3, 0]), ([-1] * 5, [-1, -1]), ([2, 40, 40, 90, 90], [0, 0])],
    ids=["equal to an anchor", "padding", "in pixels"],
)
def test_targets_of_one_label(label, classes):
    anchors = np.float32([[[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]]])
    offsets, mask, found = nd.MultiBoxTarget(anchors, np.float32([[label]]), np.zeros((1, 4, 2)))
    assert found.tolist() == [classes]
    assert mask.tolist() == [[each > 0 for each in classes for _ in range(4)]]
    assert not offsets.any()


@both_floats
@pytest.mark.parametrize("ratio, fewest", [(-1, 0), (3, 0), (0.1, 150), (np.inf, 0)])
def test_targets(rng, dtype, ratio, fewest):
    anchors, truths = (random_boxes(rng, (n,)).astype(dtype) for n in (1101, 7))
    label = np.vstack([np.column_stack([np.arange(7), truths]), np.full((2, 5), -1)])
    logits = rng.normal(size=(5, 1101)).astype(dtype)
    iou = overlaps(anchors, truths)
    match = reference_matching(iou, 1e-6)[0]
    match = np.where((match < 0) & (iou.max(1) > 0.5), iou.argmax(1), match)
    positive = match >= 0
    classes = np.where(positive, match + 1, 0 if ratio < 0 else -1)
    if ratio > 0:
        hardest = falling(-np.exp(logits[0]) / np.exp(logits).sum(0))
        hardest = hardest[(~positive & (iou.max(1) < 0.3))[hardest]]
        classes[hardest[: max(int(min(positive.sum() * ratio, 1101)), fewest)]] = 0

    inputs = anchors[None], label[None], logits[None]
    offsets, mask, found = contrib.MultiBoxTarget(*inputs, 0.5, -1, ratio, 0.3, fewest)
    assert found[0].tolist() == classes.tolist()
    assert np.array_equal(mask[0], positive.repeat(4))
    expected = encoded(truths[match], anchors) / [0.1, 0.1, 0.2, 0.2] * positive[:, None]
    np.testing.assert_allclose(offsets[0], expected.ravel(), atol=1e-4)


@both_floats
@pytest.mark.parametrize("background, topk", [(0, None), (1, 300), (3, 5), (-1, 300)])
def test_detections(rng, dtype, background, topk):
    count = 2053
    anchors, offsets = random_boxes(rng, (count,), 0.7), rng.normal(size=(count, 4))
    scores = rng.random((4, count)).round(2).astype(dtype)
    foreground = scores[np.arange(4) != background]
    order = falling(foreground.max(0))[: (foreground.max(0) >= 0.75).sum()][:topk]
    boxes = decoded(offsets * [0.1, 0.1, 0.2, 0.2], anchors).clip(0, 1)[order]
    classes = foreground.argmax(0)[order]
    classes[~survivors(boxes, classes, 0.5, beats=np.greater_equal)] = -1

    inputs = scores[None], offsets.reshape(1, -1), anchors[None]
    found = nd.MultiBoxDetection(*inputs, True, 0.75, background, nms_topk=topk)[0]
    expected = np.column_stack([classes, foreground.max(0)[order], boxes])
    np.testing.assert_allclose(found[: len(order)], expected, atol=1e-5)
    # As in MXNet, the rows past the cut hold the anchors that were there before sorting.
    valid = foreground.max(0)[foreground.max(0) >= 0.75]
    assert (found[len(order) :, 0] == -1).all() and (found[len(valid) :] == -1).all()
    np.testing.assert_array_equal(found[len(order) : len(valid), 1], valid[len(order) :])


@both_floats
@pytest.mark.parametrize("entrants, rows", [(500, 90), (-1, 1200), (3, 5)])
def test_proposals(rng, dtype, entrants, rows):
    scores = rng.random((1, 4, 17, 29)).round(2).astype(dtype)
    deltas = (rng.normal(size=(1, 8, 17, 29)) / 3).astype(dtype)
    y, x = np.indices((17, 29))[..., None]
    halves = np.array([15.5, 31.5])
    anchors = np.stack([16 * at + 7.5 + sign * halves for sign in (-1, 1) for at in (x, y)], -1)
    boxes = decoded(deltas.reshape(2, 4, 17, 29).transpose(2, 3, 0, 1), anchors, pad=1)
    boxes = boxes.clip(0, [439, 249, 439, 249])
    small = (boxes[..., 2:] - boxes[..., :2] + 1 < 20).any(-1)
    boxes[small] += [-10, -10, 10, 10]
    ranks = np.where(small | (y >= 15) | (x >= 27), -1, scores[0, 2:].transpose(1, 2, 0)).ravel()
    order = falling(ranks)[: entrants if entrants > 0 else None]
    boxes = boxes.reshape(-1, 4)
    order = np.resize(order[survivors(boxes[order], np.zeros(len(order)), 0.7, pad=1)], rows)

    inputs = scores, deltas, np.array([[250, 440, 2]])
    found, found_scores = nd.Proposal(*inputs, entrants, rows, 0.7, 10, (2, 4), (1,), 16, True)
    np.testing.assert_allclose(found, np.insert(boxes[order], 0, 0, axis=1), atol=1e-3)
    assert np.array_equal(found_scores[:, 0], ranks[order])


def test_proposals_repeat_and_a_batch_needs_multi_proposal():
    inputs = [
        np.float32([[[[0, 0]], [[0.9, 0.2]]]]),
        np.zeros((1, 4, 1, 2)),
        np.array([[16, 32, 1]]),
    ]
    params = {"scales": [1], "ratios": [1], "rpn_post_nms_top_n": 5}
    assert contrib.Proposal(*inputs, **params)[:, 1].tolist() == [0, 16, 0, 16, 0]
    batch = [np.concatenate([each, each]) for each in inputs]
    found = contrib.MultiProposal(*batch, **params)
    assert found[:, :2].tolist() == [[image, x] for image in (0, 1) for x in (0, 16, 0, 16, 0)]
    with pytest.raises(ophost.ShapeError, match="Use MultiProposal"):
        contrib.Proposal(*batch, **params)


def test_a_diverged_model_proposes_finite_boxes():
    maps = [np.full((1, channels, 3, 4), np.nan, np.float32) for channels in (24, 48)]
    boxes, scores = contrib.Proposal(*maps, np.float32([[48, 64, 1]]), output_score=True)
    assert np.isfinite(boxes).all()
    assert (scores == -1).all()


def test_results_do_not_depend_on_the_threads(rng):
    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    boxes = random_boxes(rng, (5, 3000)).astype(np.float32)
    rows, anchors = scored(rng, boxes, classes=3).astype(np.float32), boxes[:1]
    label, logits = np.delete(rows[:, :9], 1, axis=2), normal(5, 4, 3000)
    offsets, maps = normal(5, 3000, 4), [normal(5, 24, 9, 11), normal(5, 48, 9, 11)]

    def results():
        return [
            contrib.box_nms(rows, id_index=0),
            contrib.box_iou(boxes[0], boxes[1, :99]),
            contrib.box_iou(boxes[0], boxes[1, :9]),
            *contrib.bipartite_matching(logits, threshold=0),
            *contrib.box_encode(rows[..., 1], rows[..., 0], boxes, boxes, *np.ones((2, 4))),
            contrib.box_decode(offsets, anchors),
            contrib.MultiBoxPrior(np.zeros((1, 1, 150, 151), np.float32)),
            *contrib.MultiBoxTarget(anchors, label, logits, negative_mining_ratio=3),
            contrib.MultiBoxDetection(logits, offsets.reshape(5, -1), anchors),
            contrib.MultiProposal(*maps, np.float32([[140, 170, 1]] * 5)),
        ]

    before, found = ophost.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            ophost.set_num_threads(threads)
            found.append([each.tobytes() for each in results()])
    finally:
        ophost.set_num_threads(before)
    assert found[0] == found[1] == found[2]
