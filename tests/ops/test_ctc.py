import itertools

import numpy as np
import pytest
from scipy.special import log_softmax

import ophost
from ophost import autograd, nd

FLOATS = [np.float32, np.float64]
BOTH_LENGTHS = {"use_data_lengths": True, "use_label_lengths": True}


def train(data, *others, head=None, **params):
    x = nd.array(data, dtype=data.dtype)
    x.attach_grad()
    with autograd.record():
        loss = nd.CTCLoss(x, *map(nd.array, others), **params)
    loss.backward(None if head is None else nd.array(head, dtype=data.dtype))
    return loss.asnumpy(), x.grad.asnumpy()


def arrivals(log_emissions, states):
    """The log probability of reaching each state in each frame, before it emits."""
    may_skip = np.append([False, False], states[2:] != states[:-2])[: len(states)]
    found = np.full(log_emissions.shape, -np.inf)
    found[0, :2] = 0
    for t in range(1, len(found)):
        last = np.append([-np.inf, -np.inf], found[t - 1] + log_emissions[t - 1])
        skipping = np.where(may_skip, last[:-2], -np.inf)
        found[t] = np.logaddexp(np.logaddexp(last[2:], last[1:-1]), skipping)
    return found


def reference(logits, label, blank=0):
    """The loss and gradient of one sample, from float64 logarithms."""
    states = np.full(2 * len(label) + 1, blank)
    states[1::2] = label
    log_p = log_softmax(logits.astype(np.float64), axis=1)
    emitted = log_p[:, states]
    onward = arrivals(emitted[::-1, ::-1], states[::-1])[::-1, ::-1]
    through = arrivals(emitted, states) + emitted + onward
    total = np.logaddexp.reduce(through[0])
    return -total, np.exp(log_p) - np.exp(through - total) @ np.eye(logits.shape[1])[states]


def assert_matches_reference(logits, label, atol):
    loss, grad = train(logits[:, None], [label])
    expected_loss, expected_grad = reference(logits, label)
    np.testing.assert_allclose(loss[0], expected_loss, rtol=10 * np.finfo(logits.dtype).eps)
    np.testing.assert_allclose(grad[:, 0], expected_grad, rtol=0, atol=atol)


@pytest.mark.parametrize("label", [[], [1], [2, 2], [1, 2, 1], [1, 1, 2]], ids=str)
def test_the_loss_sums_every_path_that_spells_the_label(label):
    logits = np.random.default_rng(0).normal(size=(5, 3))
    p = np.exp(log_softmax(logits, axis=1))
    total = sum(
        p[range(5), path].prod()
        for path in itertools.product(range(3), repeat=5)
        if [letter for letter, _ in itertools.groupby(path) if letter] == label
    )
    loss = nd.CTCLoss(logits[:, None], np.array([[*label, 0]]))
    np.testing.assert_allclose(loss, [-np.log(total)], rtol=1e-14)


@pytest.mark.parametrize("variant", ophost.instruction_sets())
@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 5e-6), (np.float64, 1e-12)])
@pytest.mark.parametrize("letters, blank_label", [(3, "first"), (16, "last"), (29, "first")])
def test_labels_of_every_length_match_the_reference(
    letters, blank_label, dtype, tolerance, variant
):
    rng = np.random.default_rng(1)
    lengths = np.array([0, 1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 32])
    frames, head = 2 * lengths + rng.integers(1, 6, len(lengths)), rng.uniform(-1, 1, len(lengths))
    data = rng.normal(scale=2, size=(70, len(lengths), letters)).astype(dtype)
    blank = 0 if blank_label == "first" else letters - 1
    labels = rng.integers(letters - 1, size=(len(lengths), 33)) + (blank == 0)
    params = {"blank_label": blank_label, **BOTH_LENGTHS}
    with ophost.instruction_set(variant):
        loss, grad = train(data, labels, frames, lengths, head=head, **params)
        np.testing.assert_array_equal(nd.CTCLoss(data, labels, frames, lengths, **params), loss)
    for n, (used, length) in enumerate(zip(frames, lengths, strict=True)):
        expected_loss, expected_grad = reference(data[:used, n], labels[n, :length], blank)
        np.testing.assert_allclose(loss[n], expected_loss, rtol=tolerance)
        np.testing.assert_allclose(grad[:used, n], head[n] * expected_grad, rtol=0, atol=tolerance)
        assert not grad[used:, n].any()


@pytest.mark.parametrize("dtype, atol", [(np.float32, 2e-5), (np.float64, 1e-9)])
@pytest.mark.parametrize("blank_bias", [0, 12])
def test_a_long_sequence_does_not_underflow(blank_bias, dtype, atol):
    rng = np.random.default_rng(2)
    logits = rng.normal(size=(2000, 6)).astype(dtype)
    logits[:, 0] += blank_bias
    assert_matches_reference(logits, rng.integers(1, 6, 150), atol)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scale", [100, 1e4, 1e7])
def test_extreme_logits(scale, dtype):
    rng = np.random.default_rng(3)
    logits = (rng.normal(size=(40, 6)) * scale).round().astype(dtype)
    assert_matches_reference(logits, rng.integers(1, 6, 11), atol=1e-5)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_masked_letter_that_the_label_needs_leaves_the_gradient_right(dtype):
    logits = np.random.default_rng(4).normal(size=(12, 4)).astype(dtype)
    logits[:, 2] = -1e9
    assert_matches_reference(logits, [1, 2, 3], atol=1e-5)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_logit_of_minus_infinity_rules_a_letter_out(dtype):
    logits = np.random.default_rng(5).normal(size=(9, 4)).astype(dtype)
    logits[:5, 2] = logits[3, 0] = -np.inf
    assert_matches_reference(logits, [1, 2], atol=1e-6)
    logits[:, 2] = -np.inf
    loss, grad = train(logits[:, None], [[1, 2]])
    assert loss == np.inf and not grad.any()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("logit", [-200, -2000, -1e30])
def test_one_unlikely_frame(logit, dtype):
    loss, grad = train(np.array([[[0, logit, 0]]], dtype), [[1]])
    np.testing.assert_allclose(loss, [np.log(2) - logit], rtol=1e-6)
    np.testing.assert_allclose(grad.ravel(), [0.5, -1, 0.5], rtol=1e-6)


def test_a_label_ends_at_its_length_or_at_its_first_padding():
    data = np.zeros((3, 1, 3), np.float32)
    losses = [
        nd.CTCLoss(data, np.array([[1, 0, 2]])),
        nd.CTCLoss(data, np.array([[0, -1, 99]]), blank_label="last"),
        nd.CTCLoss(data, np.array([[1, 2, 99]]), np.array([1]), use_label_lengths=True),
    ]
    np.testing.assert_allclose(losses, np.log(27 / 6), rtol=1e-6)


@pytest.mark.parametrize("label", [[1, 1, 0], [1, 2, 1]], ids=str)
def test_a_label_that_cannot_be_aligned_has_an_infinite_loss_and_no_gradient(label):
    loss, grad = train(np.zeros((2, 2, 3), np.float32), [label, [1, 2, 0]])
    np.testing.assert_allclose(loss, [np.inf, np.log(9)], rtol=1e-6)
    assert not grad[:, 0].any() and grad[:, 1].all()


def test_no_frames_spell_only_the_empty_label():
    assert nd.CTCLoss(np.zeros((0, 2, 3)), np.array([[0], [1]])).tolist() == [0, np.inf]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_logit_spoils_only_its_own_sample_and_only_if_its_frame_is_used(value):
    data = np.random.default_rng(6).normal(size=(6, 3, 5)).astype(np.float32)
    others = [[1, 2]] * 3, [5, 5, 6]
    clean_loss, clean_grad = train(data, *others, use_data_lengths=True)
    data[2, 0, 4] = data[5, 1] = value
    loss, grad = train(data, *others, use_data_lengths=True)
    assert np.isnan(loss[0]) and np.isnan(grad[:5, 0]).all()
    np.testing.assert_array_equal(loss[1:], clean_loss[1:])
    np.testing.assert_array_equal(grad[:, 1:], clean_grad[:, 1:])


@pytest.mark.parametrize(
    "letter, blank_label",
    [(7, "first"), (3, "first"), (-1, "first"), (np.nan, "first"), (2, "last"), (-2, "last")],
)
def test_a_letter_out_of_range_is_named(letter, blank_label):
    with pytest.raises(ophost.BoundsError, match=r"label\[0, 1\] is"):
        nd.CTCLoss(np.zeros((4, 1, 3)), np.array([[1, letter]]), blank_label=blank_label)


@pytest.mark.parametrize(
    "frames, length, culprit",
    [(5, 1, "data_lengths"), (-1, 1, "data_lengths"), (4, 3, "label_lengths"), (4, 2, "label")],
)
def test_a_length_out_of_range_or_over_a_blank_is_refused(frames, length, culprit):
    inputs = np.zeros((4, 1, 3)), np.array([[1, 0]]), np.array([frames]), np.array([length])
    with pytest.raises(ophost.BoundsError, match=rf"{culprit}\[0"):
        nd.CTCLoss(*inputs, **BOTH_LENGTHS)


def test_results_do_not_depend_on_the_number_of_threads():
    rng = np.random.default_rng(7)
    data, labels = rng.normal(size=(90, 17, 29)).astype(np.float32), rng.integers(29, size=(17, 20))
    before, results = ophost.get_num_threads(), set()
    try:
        for threads in (1, 2, 5):
            ophost.set_num_threads(threads)
            results.add(tuple(array.tobytes() for array in train(data, labels)))
    finally:
        ophost.set_num_threads(before)
    assert len(results) == 1
