"""Operators that run on the engine. They meet at a barrier, which proves that they overlap."""

import asyncio
import functools
import operator
import random
import threading

import numpy as np
import pytest

import ophost
from ophost import autograd, bridge, nd, sym
from ophost.testing import SealedDevice, check_op
from support import classic, listed, square_backward, square_forward, variable


def array_op_with_coroutines(pause):
    @ophost.register("square_later")
    class SquareLater(ophost.ArrayOp):
        async def forward(self, data):
            await asyncio.to_thread(pause)
            return data * data

        async def backward(self, grad, data):
            await asyncio.to_thread(pause)
            return 2 * data * grad


def later(pause, function):
    threading.Thread(target=lambda: (pause(), function())).start()


def array_op_with_callbacks(pause):
    @ophost.register("square_later")
    class SquareLater(ophost.ArrayOp):
        def forward(self, data, *, call, on_complete):
            out = call.output()
            later(pause, lambda: (np.square(data, out=out), on_complete()))
            return out

        def backward(self, grad, data, on_complete):
            later(pause, lambda: on_complete(2 * data * grad))


def classic_with_coroutines(pause):
    async def forward(self, is_train, req, in_data, out_data, aux):
        pause()
        square_forward(self, is_train, req, in_data, out_data, aux)

    async def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        pause()
        square_backward(self, req, out_grad, in_data, out_data, in_grad, aux)

    classic("square_later", forward, backward)


def classic_with_callbacks(pause):
    def forward(self, *arguments, on_complete):
        later(pause, lambda: (square_forward(self, *arguments), on_complete()))

    def backward(self, *arguments, on_complete):
        later(pause, lambda: (square_backward(self, *arguments), on_complete()))

    classic("square_later", forward, backward, exec_type="async")


def classic_that_blocks(pause):
    def forward(self, *arguments):
        pause()
        square_forward(self, *arguments)

    def backward(self, *arguments):
        pause()
        square_backward(self, *arguments)

    classic("square_later", forward, backward, exec_type="async")


every_style = pytest.mark.parametrize(
    "define",
    [
        array_op_with_coroutines,
        array_op_with_callbacks,
        classic_with_coroutines,
        classic_with_callbacks,
        classic_that_blocks,
    ],
)


def meeting(parties):
    return threading.Barrier(parties, timeout=30).wait


def total(terms):
    return functools.reduce(operator.add, terms)


@every_style
def test_eight_eager_calls_overlap_forward_and_backward(define):
    define(meeting(8))
    x = variable([3])
    with autograd.record():
        y = total([nd.square_later(nd.square_later(x)) for _ in range(8)])
    y.backward()
    assert (listed(y), listed(x.grad)) == ([8 * 81], [8 * 4 * 27])


@every_style
def test_eight_branches_of_a_depth_first_graph_overlap(define):
    define(meeting(8))
    x = sym.var("x")
    graph = total([sym.square_later(sym.square_later(x * n) + 1) * 2 for n in range(8)])
    executor = graph.simple_bind(ophost.cpu(), x=(1,))
    value = sum(2 * (4 * n * n + 1) ** 2 for n in range(8))
    assert listed(executor.forward(x=nd.array([2]))[0]) == [value]
    assert listed(executor.forward(True, x=nd.array([2]))[0]) == [value]
    executor.backward()
    assert listed(executor.grad_dict["x"]) == [sum(16 * n * n * (4 * n * n + 1) for n in range(8))]


@every_style
def test_the_checker_and_the_bridge_run_it(define):
    define(lambda: None)
    check_op("square_later", ophost.Sample("matrix", [np.arange(6.0).reshape(2, 3)]))
    assert nd.square_later(np.array([3.0])).tolist() == [9]
    recipe, inputs = bridge.arrange("square_later", (np.array([3.0]),), {}, (np.ndarray,))
    prepared = recipe.prepare(tuple((x.shape, x.dtype) for x in inputs))
    outputs, state = prepared.forward(inputs, True, [True])
    grads = prepared.backward(state, [np.ones(1)], prepared.needed(inputs, outputs), [True], True)
    assert (outputs[0].tolist(), grads[0].tolist()) == ([9], [6])


@every_style
def test_inputs_are_read_as_they_were_at_the_call(define):
    go = threading.Event()
    define(go.wait)
    shared = np.array([2], np.float32)
    x, y, out = nd.array([3]), nd.from_numpy(shared), nd.zeros(1)
    results = nd.square_later(x), nd.square_later(y), nd.square_later(x, out=out)
    shared[:] = 0
    ophost.engine.push(lambda: x.__setitem__(0, 1), write=[x])
    go.set()
    assert [*map(listed, results), listed(out)] == [[9], [4], [9], [9]]


@every_style
def test_overwriting_a_saved_input_is_noticed(define):
    define(lambda: None)
    x = variable([3])
    with autograd.record():
        y = nd.square_later(x)
    x[:] = 10
    with pytest.raises(ophost.GradientError, match="overwritten"):
        y.backward()


@pytest.fixture
def checked():
    @ophost.register("checked")
    class Checked(ophost.ArrayOp):
        async def forward(self, data):
            if data[0] < 0:
                raise KeyError("negative")
            return data + 0

        def backward(self, grad, data, *, on_complete):
            on_complete(KeyError("zero") if data[0] == 0 else grad)


def test_a_failure_reaches_the_reader_of_a_dependant(checked):
    y = nd.checked(nd.checked(nd.array([-1])))
    with pytest.raises(KeyError, match="negative") as caught:
        y + 1
    assert caught.traceback[-1].name == "forward"
    operator_note, shapes, origin = caught.value.__notes__
    assert "'checked'" in operator_note
    assert "(1,)" in shapes
    assert __file__ in origin
    assert listed(nd.checked(nd.array([1]))) == [1]
    nd.waitall()


def test_a_failed_backward_changes_no_gradient(checked):
    good, bad = variable([1]), variable([0])
    with autograd.record():
        y = nd.checked(bad) + nd.checked(good)
    with pytest.raises(KeyError, match="zero"):
        y.backward()
    assert listed(good.grad) == [0]


def test_an_executor_raises_for_the_node_and_then_works(checked):
    x = sym.var("x")
    graph = sym.checked(x, name="first") + sym.checked(x, name="second")
    executor = graph.simple_bind(ophost.cpu(), x=(1,))
    with pytest.raises(KeyError, match="negative") as caught:
        executor.forward(x=nd.array([-1]))
    assert "'first'" in caught.value.__notes__[-1]
    executor.forward(True, x=nd.array([0]))
    with pytest.raises(KeyError, match="zero"):
        executor.backward()
    nd.waitall()
    assert listed(executor.forward(x=nd.array([2]))[0]) == [4]


def test_a_dropped_callback_is_an_error():
    classic("forgetful", lambda self, is_train, req, in_data, out_data, aux, on_complete: None)
    with pytest.raises(ophost.ContractError, match="forgetful: on_complete was dropped"):
        nd.forgetful(nd.ones(1)).asnumpy()


def test_an_operator_may_call_and_wait_for_another(checked):
    async def forward(self, is_train, req, in_data, out_data, aux):
        y = nd.checked(in_data[0])
        nd.waitall()
        out_data[0][:] = y + 1

    classic("outer", forward)
    x = nd.ones(1)
    ys = [nd.outer(nd.outer(x)) for _ in range(4)]
    x[:] = 0
    assert [*map(listed, ys)] == [[3]] * 4


def test_states_are_updated_in_order_and_hidden_outputs_are_kept():
    @ophost.register("scaled_by_count")
    class ScaledByCount(ophost.ArrayOp):
        auxiliary_states, hidden_outputs = ("count",), ("scale",)

        def infer_shape(self, in_shape):
            return in_shape, [in_shape[0], (1,)], [(1,)]

        async def forward(self, data, count):
            count += 1
            return data * count, count.copy()

        def backward(self, grad, scale):
            return grad * scale

    x, count = variable([1]), nd.zeros(1)
    with autograd.record():
        ys = [nd.scaled_by_count(x, count) for _ in range(3)]
    autograd.backward(ys)
    assert ([*map(listed, ys)], listed(count), listed(x.grad)) == ([[1], [2], [3]], [3], [6])

    state = sym.var("count")
    first = sym.scaled_by_count(sym.scaled_by_count(sym.var("x"), state) * 10, state)
    graph = sym.Group([first, sym.scaled_by_count(sym.var("x"), state)])
    executor = graph.bind(None, {"x": x}, {"x": nd.zeros(1)}, aux_states={"count": nd.zeros(1)})
    assert [*map(listed, executor.forward(True))] == [[20], [3]]


def test_a_shape_that_depends_on_the_values_makes_the_call_wait():
    @ophost.register("positives")
    class Positives(ophost.ArrayOp):
        def infer_shape(self, in_shape):
            return in_shape, [(None,)], []

        async def forward(self, data):
            return data[data > 0]

    assert nd.positives(nd.array([1, -1, 2])).shape == (2,)
    assert listed((sym.positives(sym.var("x")) * 2).eval(x=nd.array([1, -1]))[0]) == [2]


def test_an_operator_declared_sync_runs_inline_even_inside_an_event_loop():
    @ophost.register("inline")
    class Inline(ophost.ArrayOp):
        exec_type = "sync"

        async def forward(self, data):
            raise KeyError("at once")

    async def call():
        nd.inline(nd.ones(1))

    with pytest.raises(KeyError, match="at once"):
        asyncio.run(call())


def test_an_unknown_execution_type_is_refused():
    classic("odd", square_forward, exec_type="lazy")
    with pytest.raises(ophost.ContractError, match="exec_type should be one of"):
        nd.odd(nd.ones(1))


def test_a_cross_device_copy_takes_inputs_from_anywhere():
    @ophost.register("gathered_product")
    class GatheredProduct(ophost.ArrayOp):
        exec_type, arguments = "cross_device_copy", ("a", "b")

        def infer_context(self, in_ctx):
            return ophost.cpu(2)

        def forward(self, a, b):
            return a * b

        def backward(self, grad, a, b):
            return grad * b, grad * a

    a, b = nd.array([2], ophost.cpu(0)), nd.array([5], ophost.cpu(1))
    b.attach_grad()
    with autograd.record():
        y = nd.gathered_product(a, b * 1)
    y.backward()
    assert (y.context, listed(y), listed(b.grad)) == (ophost.cpu(2), [10], [2])


def test_an_observer_sees_the_work_on_its_own_thread(checked, host):
    class Threads(ophost.Observer):
        def leave(self, event):
            events.append((event.operator, event.thread == threading.get_ident() != main))

    events, main = [], threading.get_ident()
    host.add_observer(Threads())
    nd.checked(nd.array([1])).wait_to_read()
    assert events == [("checked", True)]


def test_a_seed_gives_the_same_numbers_whichever_call_runs_first():
    @ophost.register("noise")
    class Noise(ophost.ArrayOp):
        async def forward(self, data, *, call):
            turns[int(data[0])].wait()
            return call.rng.random(1, np.float32)

    runs = []
    for order in ((0, 1), (1, 0)):
        ophost.random.seed(7)
        turns = threading.Event(), threading.Event()
        results = [nd.noise(nd.array([n])) for n in (0, 1)]
        for n in order:
            turns[n].set()
            results[n].wait_to_read()
        runs.append([*map(listed, results)])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


@every_style
@pytest.mark.filterwarnings("ignore:.*dense")
def test_sparse_inputs_and_gradients_are_made_dense(define):
    define(lambda: None)
    x, table = nd.array([[0, 3]]).tostype("csr"), variable([[1], [2]])
    assert listed(nd.square_later(x)) == [[0, 9]]
    with autograd.record():
        rows = nd.square_later(table)
        y = nd.Embedding(nd.array([1]), rows, input_dim=2, output_dim=1, sparse_grad=True)
    y.backward()
    assert listed(table.grad) == [[0], [4]]


@pytest.mark.parametrize("seed", range(10))
def test_a_random_graph_gives_what_it_gives_with_inline_operators(seed):
    def results(exec_type):
        classic("sq", square_forward, square_backward, exec_type=exec_type)
        rng, values = random.Random(seed), [sym.var("x")]
        for _ in range(30):
            a, b = rng.choice(values), rng.choice(values)
            values.append(rng.choice([sym.sq(a), sym.sq(b), (a + b) / 2, a * b, a.reshape((2,))]))
        executor = sym.Group(values[::-4]).simple_bind(ophost.cpu(), x=(2,))
        outputs = executor.forward(True, x=nd.array([0.99, -0.9]))
        executor.backward()
        return np.array([*map(listed, (*outputs, executor.grad_dict["x"]))])

    np.testing.assert_allclose(results("async"), results("sync"), rtol=1e-5)


@every_style
@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_it_runs_on_a_device_inside_a_subgraph(define, host):
    define(meeting(2))
    host.register(ophost.Device("sealed", SealedDevice))
    device, data = ophost.Context("sealed"), sym.var("data")
    block = ophost.subgraph("block", sym.square_later(data) + sym.square_later(data))
    x = nd.array([3], device)
    x.attach_grad()
    with autograd.record():
        y = block(x)
    y.backward()
    assert (y.context, listed(y), listed(x.grad)) == (device, [18], [12])


def test_a_cross_device_copy_goes_between_devices_and_the_cpu(host):
    def forward(self, is_train, req, in_data, out_data, aux):
        out_data[0][:] = in_data[0]

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        in_grad[0][:] = out_grad[0] * 2

    host.register(ophost.Device("sealed", SealedDevice))
    device = ophost.Context("sealed")
    members = {"infer_context": lambda self, in_ctx: device if in_ctx[0].is_cpu else ophost.cpu()}
    classic("across", forward, backward, exec_type="cross_device_copy", **members)
    x = variable([3])
    with autograd.record():
        there = nd.across(x)
        back = nd.across(there)
    back.backward()
    assert (there.context, back.context) == (device, ophost.cpu())
    assert (listed(back), listed(x.grad)) == ([3], [4])
