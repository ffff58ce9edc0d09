"""The samplers against SciPy's distributions, and the streams that they draw from."""

import threading

import numpy as np
import pytest
from scipy import stats

import ophost
from ophost import autograd, cpu, nd, sym
from support import listed, run_python, variable

COUNT, SIGNIFICANCE = 20_000, 1e-4
CASES = [
    ("uniform", (-2, 3), stats.uniform(-2, 5)),
    ("normal", (1, 3), stats.norm(1, 3)),
    ("gamma", (2.5, 3), stats.gamma(2.5, scale=3)),
    ("gamma", (0.3, 1), stats.gamma(0.3)),
    ("exponential", (4,), stats.expon(scale=4)),
    ("poisson", (3.5,), stats.poisson(3.5)),
    ("poisson", (900,), stats.poisson(900)),
    ("negative_binomial", (4, 0.3), stats.nbinom(4, 0.3)),
    ("generalized_negative_binomial", (6, 0.5), stats.nbinom(2, 0.25)),
    ("generalized_negative_binomial", (6, 0), stats.poisson(6)),
]


@pytest.fixture(autouse=True)
def seeded():
    ophost.random.seed(7)


def assert_fits(array, law):
    values = np.asarray(array, np.float64).ravel()
    if hasattr(law, "pmf"):  # spread each count over its step of the CDF
        shares = law.cdf(values - 1) + law.pmf(values) * np.random.default_rng(0).random(
            values.size
        )
    else:
        shares = law.cdf(values)
    assert stats.kstest(shares, "uniform").pvalue > SIGNIFICANCE


@pytest.mark.parametrize(("name", "values", "law"), CASES)
def test_each_form_fits_its_distribution(name, values, law):
    sampler = getattr(nd.random, name)
    for dtype in (np.float32, np.float64):
        drawn = sampler(*values, COUNT, dtype)
        assert drawn.dtype is dtype
        assert_fits(drawn, law)
    arrays = [nd.array([0.5, value]) for value in values]
    drawn = sampler(*arrays, shape=COUNT)
    assert drawn.shape == (2, COUNT)
    assert_fits(drawn[1], law)
    assert_fits(getattr(sym.random, name)(*values, COUNT).eval()[0], law)
    own = [1 / values[0]] if name == "exponential" else values
    assert_fits(getattr(nd.random, f"{name}_like")(nd.empty(COUNT), *own), law)


@pytest.mark.parametrize("variant", ophost.instruction_sets())
@pytest.mark.parametrize(("name", "law"), [("uniform", stats.uniform), ("normal", stats.norm)])
def test_blocks_fit_and_are_independent(variant, name, law):
    with ophost.instruction_set(variant):
        values = getattr(nd.random, name)(shape=1 << 18).asnumpy()
    assert_fits(values, law())
    shares = law.cdf(values)
    for lag in (1, 16, 2048, 4096):
        cells = np.histogram2d(shares[:-lag], shares[lag:], 16, [[0, 1], [0, 1]])[0]
        assert stats.chisquare(cells.ravel()).pvalue > SIGNIFICANCE
    beyond = int(((shares < 0.0005) | (shares > 0.9995)).sum())
    assert stats.binomtest(beyond, values.size, 0.001).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("size", [0, 1, 16, 31, 33, 65, 4095, 4097])
@pytest.mark.parametrize("sampler", [nd.random.uniform, nd.random.normal])
def test_every_instruction_set_fills_just_its_array_alike(sampler, size):
    results = []
    for variant in ophost.instruction_sets():
        ophost.random.seed(1)
        whole = nd.full(size + 2, np.nan)
        with ophost.instruction_set(variant):
            sampler(0, 2, out=whole[1 : size + 1])
        results.append(whole.asnumpy())
        assert np.isnan(results[-1]).nonzero()[0].tolist() == [0, size + 1]
        np.testing.assert_allclose(results[-1], results[0], atol=1e-5)


def test_small_draws_fit():
    assert_fits([listed(nd.random.uniform(shape=16)) for _ in range(300)], stats.uniform())
    assert_fits([listed(nd.random.randn(3)) for _ in range(1000)], stats.norm())
    assert_fits([listed(nd.random.randn(3, loc=2, scale=5)) for _ in range(1000)], stats.norm(2, 5))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_uniform_never_reaches_high(dtype):
    high = float(np.nextafter(np.ones((), dtype), np.full((), 2, dtype)))
    assert set(listed(nd.random.uniform(1, high, 100, dtype))) == {1}
    most = float(np.finfo(dtype).max)
    assert_fits(nd.random.uniform(-most, most, 500, dtype).asnumpy() / most, stats.uniform(-1, 2))


def test_randint_and_multinomial_fit():
    assert_fits(nd.random.randint(-3, 9, COUNT), stats.randint(-3, 9))
    rows = np.array([[0.1, 0, 0.2, 0.7, 0], [0, 0.5, 0.25, 0.125, 0.125]])
    drawn = listed(nd.random.multinomial(nd.array(rows), COUNT))
    alone = nd.random.multinomial(nd.array(3 * rows[0]), COUNT)
    for values, row in (drawn[0], rows[0]), (drawn[1], rows[1]), (alone, rows[0]):
        assert row[np.asarray(values)].all()
        assert_fits(values, stats.rv_discrete(values=(range(5), row)))


def test_multinomial_gives_log_probabilities_and_their_gradient():
    data = variable([[0.25, 0.75]])
    with autograd.record():
        drawn, logs = nd.random.multinomial(data, (2, 3), get_prob=True)
    logs.backward()
    assert drawn.shape == (1, 2, 3)
    np.testing.assert_allclose(np.exp(logs.asnumpy()), 0.25 + 0.5 * drawn.asnumpy(), 1e-6)
    ones = drawn.asnumpy().sum()
    np.testing.assert_allclose(data.grad.asnumpy(), [[(6 - ones) / 0.25, ones / 0.75]], 1e-6)
    assert len(sym.random.multinomial(sym.var("x"))) == 2  # MXNet's default for symbols


def test_shuffle_gives_each_order_of_rows_alike():
    data = nd.array([[0, 0], [1, 1], [2, 2]])
    orders = [nd.random.shuffle(data, out=data).asnumpy() for _ in range(600)]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 6
    assert stats.chisquare(counts).pvalue > SIGNIFICANCE


def test_out_gives_the_shape_and_dtype():
    out = nd.zeros((2, 3), dtype="int64")
    assert ophost.random.randint(4, 5, out=out) is out
    assert listed(out) == [[4] * 3] * 2
    wide = nd.zeros(2, dtype="float64")
    assert listed(nd.random.normal(nd.array([1, 2]), nd.zeros(2), out=wide)) == [1, 2]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: nd.random.uniform(2, 1), ophost.ParameterError),
        (lambda: nd.random.uniform(0, np.inf), ophost.ParameterError),
        (lambda: nd.random.uniform(nd.zeros(2), 1), ophost.ParameterError),
        (lambda: nd.random.uniform(shape=10**15), ophost.AllocationError),
        (lambda: nd.random.normal(0, -1), ophost.ParameterError),
        (lambda: nd.random.normal(np.nan), ophost.ParameterError),
        (lambda: nd.random.normal(sigma=2), ophost.ParameterError),
        (lambda: nd.random.exponential(0), ophost.ParameterError),
        (lambda: nd.random.gamma(nd.zeros(1), nd.ones(1)), ophost.DataError),
        (lambda: nd.random.negative_binomial(1, 1.5), ophost.ParameterError),
        (lambda: nd.random.multinomial(nd.array([np.inf, 1])), ophost.DataError),
        (lambda: nd.random.multinomial(nd.ones((2, 0))), ophost.DataError),
        (lambda: nd.random.multinomial(nd.ones(300), dtype="uint8"), ophost.ParameterError),
        (lambda: ophost.random.seed(1, "cpu"), ophost.ParameterError),
    ],
)
def test_bad_input(call, error):
    for _ in range(2):
        with pytest.raises(error):
            call()


def test_each_context_has_its_stream():
    def draw(number):
        return listed(nd.random.uniform(shape=4, ctx=cpu(number)))

    first, second = draw(0), draw(1)
    ophost.random.seed(7)
    assert draw(1) == second != first
    ophost.random.seed(3, cpu(1))
    ophost.random.seed(3, ctx=cpu(2))
    assert draw(1) == draw(2)
    assert draw(0) == first


@pytest.mark.filterwarnings("ignore::ophost.DeviceFallbackWarning")
def test_a_sampler_that_the_cpu_runs_for_a_device_draws_from_the_devices_stream():
    device = ophost.Context("sealed")
    with ophost.Host() as host:
        host.register(ophost.Device("sealed", ophost.testing.SealedDevice))
        ophost.random.seed(3, device)
        drawn = [nd.random.gamma(50, 1, 4, "float64", ctx=device) for _ in range(2)]
    assert drawn[1].context is device
    assert [*map(listed, drawn)] == np.random.default_rng(3).gamma(50, 1, (2, 4)).tolist()


def test_threads_that_draw_at_once_share_out_one_sequence():
    def draw():
        drawn.extend(nd.random.normal(shape=5000).asnumpy().tobytes() for _ in range(20))

    drawn, threads = [], [threading.Thread(target=draw) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    together, drawn = set(drawn), []
    ophost.random.seed(7)
    for _ in threads:
        draw()
    assert together == set(drawn)
    assert len(together) == 80


def test_thread_counts_agree_and_forked_children_differ():
    code = """
        import os, zlib, ophost as mx
        def show():
            os.write(1, b"%d " % zlib.crc32(mx.random.normal(shape=100_001).asnumpy()))
        for threads in (1, 3):
            mx.set_num_threads(threads)
            mx.random.seed(5)
            show()
        for _ in range(2):
            if not os.fork():
                os._exit(show() or 0)
            os.wait()
        show()
    """
    digests = run_python(code).split()
    assert digests[0] == digests[1]
    assert len(set(digests)) == 4


def test_a_seeded_bridge_call_leaves_other_threads_draws_alone():
    from ophost import bridge

    def draw():
        drawn.append((listed(nd.random.uniform()), np.random.rand()))

    class Noise(ophost.ArrayOp):
        def forward(self, data, *, call):
            other = threading.Thread(target=draw if is_watched else None)
            other.start()
            other.join()
            return call.rng.random(data.shape, data.dtype)

    x, drawn, is_watched = np.ones(2, np.float32), [], False
    with ophost.Host() as host:
        host.register("noise", Noise)
        prepared = bridge.arrange("noise", [x], {}, (np.ndarray,))[0].prepare(((x.shape, x.dtype),))
    first = prepared.forward_seeded([x], False, (), lambda: 3)[0]
    is_watched = True
    np.random.seed(1)
    again = prepared.forward_seeded([x], False, (), lambda: 3)[0]
    np.random.seed(1)
    ophost.random.seed(7)
    draw()
    assert drawn[0] == drawn[1]
    assert first[0].tolist() == again[0].tolist()
