"""FullyConnected, Activation and Embedding."""

import numpy as np
import pytest

from ophost import nd
from training_pass import assert_all_close, assert_same_bits_on_any_threads, noise, train


def test_fully_connected_by_hand():
    inputs = [np.array([[[1.0], [2]]]), np.array([[1.0, 10], [100, 0]]), np.array([0.5, 0])]
    found = train(nd.FullyConnected, inputs, np.array([[1, 2]]), num_hidden=2)
    expected = [[[21.5, 100]], [[[201], [10]]], [[1, 2], [2, 4]], [1, 2]]
    assert [each.tolist() for each in found] == expected


@pytest.mark.parametrize("flatten, features, shape", [(True, 1, (2, 3)), (False, 2, (3,))])
def test_fully_connected_on_a_vector(flatten, features, shape):
    assert (
        nd.FullyConnected(np.ones(2), np.ones((3, features)), None, 3, True, flatten).shape == shape
    )


@pytest.mark.parametrize(
    "act_type, values, slopes",
    [
        ("relu", [0, 0, 1000], [0, 0, 1]),
        ("sigmoid", [0, 0.5, 1], [0, 0.25, 0]),
        ("tanh", [-1, 0, 1], [0, 1, 0]),
        ("softrelu", [0, np.log(2), 1000], [0, 0.5, 1]),
        ("softsign", [-1000 / 1001, 0, 1000 / 1001], [1001**-2, 1, 1001**-2]),
    ],
)
def test_activations_at_zero_and_far_from_it(act_type, values, slopes):
    found = train(nd.Activation, [np.float32([-1000, 0, 1000])], np.ones(3), act_type=act_type)
    np.testing.assert_allclose(found, [values, slopes], rtol=1e-6)


@pytest.mark.parametrize(
    "rows, width, count", [(1, 1, 5), (20000, 1, 9000), (300, 67, 999), (3, 9000, 7)]
)
@pytest.mark.parametrize("op", [nd.Embedding, nd.contrib.SparseEmbedding], ids=["dense", "sparse"])
def test_embedding_sums_the_gradients_of_repeated_ids(op, rows, width, count):
    ids = np.random.default_rng(0).integers(rows, size=count)
    table, head, sums = noise((rows, width)), noise((count, width)), np.zeros((rows, width))
    np.add.at(sums, ids, head)
    out, _, d_table = train(op, [ids, table], head, input_dim=rows, output_dim=width)
    assert_all_close([out, d_table], [table[ids], sums], 0)


@pytest.mark.parametrize("ids", ["float16", "float64"])
@pytest.mark.parametrize("weight", ["float16", "int8", "float32"])
def test_embedding_takes_the_nearest_row(ids, weight):
    data = np.array([-np.inf, -1, np.nan, 1.9, 2, 3, np.inf], ids)
    out = nd.Embedding(data, np.array([[5], [6], [7]], weight), input_dim=3, output_dim=1)
    assert out.dtype == weight and out.ravel().tolist() == [5, 5, 5, 6, 7, 7, 7]


def test_embedding_sums_float16_gradients_in_float32():
    inputs = [np.zeros(4000, int), np.ones((1, 1), np.float16)]
    assert train(nd.Embedding, inputs, np.ones((4000, 1)), input_dim=1, output_dim=1)[2] == 4000


def test_threads_do_not_change_the_bits_of_embedding():
    inputs = [np.random.default_rng(0).integers(700, size=2000), noise((700, 50), np.float32)]
    assert_same_bits_on_any_threads(
        lambda: train(nd.Embedding, inputs, input_dim=700, output_dim=50)
    )
