"""Memory and objects that an operator, its caller and the host's caches might come to share."""

import copy
import gc
import pickle
import weakref
from typing import Any

import numpy as np
import pytest

import ophost
from ophost import ArrayOp, CustomOp, CustomOpProp, autograd, nd, register
from support import classic, gradient_of, listed, square_backward, square_forward, variable

pytestmark = pytest.mark.usefixtures("host")
LARGE = 20_000  # enough elements to be pooled, and for a gradient to be handed over uncopied


def define(name, **members):
    return register(name)(type(name, (ArrayOp,), members))


class TestResults:
    @pytest.mark.parametrize("wrap", [nd.array, np.array])
    @pytest.mark.parametrize("pick", [lambda t: t[0], lambda t: t[0][:], lambda t: t])
    def test_a_table_that_the_operator_keeps_is_copied(self, pick, wrap):
        define(
            "table",
            prepare=lambda self, shapes, dtypes: (np.ones(shapes[0], dtypes[0]),),
            forward=lambda self, data, *, call: pick(call.prepared),
        )
        nd.table(wrap([0.0]))[:] = 7
        assert nd.table(wrap([0.0]))[0] == 1

    @pytest.mark.parametrize("size", [3, LARGE])
    def test_a_fresh_result_or_gradient_is_not_copied(self, size):
        addresses = []

        def noted(array):
            addresses.append(array.ctypes.data)
            return array

        define(
            "fresh",
            forward=lambda self, data, *, call: noted(call.output()),
            backward=lambda self, grad: noted((grad[None] * 2).reshape(-1)),
        )
        x = variable(np.ones(size))
        with autograd.record():
            y = nd.fresh(x)
        y.backward()
        assert np.asarray(y).ctypes.data == addresses[0]
        assert (np.asarray(x.grad).ctypes.data == addresses[1]) == (size == LARGE)

    @pytest.mark.parametrize("size", [1, LARGE])
    def test_backward_may_reuse_a_buffer(self, size):
        buffer = np.zeros(size, "float32")
        define(
            "sq",
            forward=lambda self, data: data * data,
            backward=lambda self, grad, data: np.multiply(2 * data, grad, out=buffer),
        )
        a, b = variable(np.full(size, 3)), variable(np.full(size, 5))
        with autograd.record():
            y = nd.sq(a) + nd.sq(b)
        y.backward()
        buffer[:] = -1
        assert (set(listed(a.grad)), set(listed(b.grad))) == ({6}, {10})

    def test_one_gradient_returned_twice_gives_two_arrays(self):
        define(
            "both",
            arguments=("a", "b"),
            forward=lambda self, a, b: 2 * (a + b),
            backward=lambda self, grad: [2 * grad] * 2,
        )
        a, b = variable(np.ones(LARGE)), variable(np.ones(LARGE))
        with autograd.record():
            y = nd.both(a, b)
        y.backward()
        a.grad[:] = 0
        assert set(listed(b.grad)) == {2}

    def test_a_function_that_returns_one_array_twice(self):
        twice = type("Twice", (autograd.Function,), {"forward": lambda self, x: [x * 2] * 2})
        first, second = twice()(nd.ones(1))
        first += 1
        assert listed(second) == [2]


@pytest.mark.parametrize(
    "keep, take",
    [
        (lambda x: x, lambda kept: kept),
        (lambda x: [x.reshape(-1)], lambda kept: kept[0]),
        (lambda x: {"x": x}, lambda kept: kept["x"]),
        (np.asarray, nd.array),
    ],
)
@pytest.mark.parametrize("kind", ["classic", "reordered", "function"])
@pytest.mark.parametrize("make", [nd.from_numpy, nd.array])
def test_an_input_that_forward_put_on_self_is_intact_or_an_error(make, kind, keep, take):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.kept = keep(in_data[0])

    def reordered(self, in_data, is_train, req, out_data, aux):
        self.kept = keep(in_data[0])

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        in_grad[0][:] = 2 * take(self.kept)

    class Square(autograd.Function):
        def forward(self, x):
            self.kept = keep(x)
            return x * x

        def backward(self, grad):
            return 2 * take(self.kept)

    chosen = forward if kind == "classic" else reordered
    classic("sq", chosen, backward, declare_backward_dependency=lambda self, *ids: [])
    source = np.full(1, 3, "float32")
    x = make(source)
    x.attach_grad()
    with autograd.record():
        y = Square()(x) if kind == "function" else nd.sq(x)
    (source if make is nd.from_numpy else x)[:] = 10
    if make is nd.array and keep is not np.asarray:
        with pytest.raises(ophost.GradientError, match=r"self\.kept, which was overwritten"):
            y.backward()
    else:
        y.backward()
        assert listed(x.grad) == [6]


@pytest.mark.parametrize("relation", ["is", "holds", "is held by"])
def test_calls_keep_their_own_state_however_the_prop_is_tied_to_the_operator(relation):
    class Op(CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            getattr(self, "prop", self).x = in_data[0].asnumpy()
            out_data[0][:] = in_data[0] ** 2

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            in_grad[0][:] = out_grad[0] * 2 * getattr(self, "prop", self).x

    @register("sq")
    class Prop(CustomOpProp, Op):
        def __init__(self):
            self.op = Op()

        def create_operator(self, ctx, shapes, dtypes):
            holder = Op()
            holder.prop = self
            return {"is": self, "holds": self.op, "is held by": holder}[relation]

    assert gradient_of(lambda x: nd.sq(nd.sq(nd.sq(x))), [2]) == [8 * 2**7]


class TestStates:
    @pytest.fixture(autouse=True)
    def counter(self, host):
        def forward(self, data, count, *, call):
            count += call.is_train
            return data + count

        define("counted", auxiliary_states=("count",), forward=forward)

    def test_a_strided_numpy_state_is_updated(self):
        table = np.zeros((2, 2))
        with autograd.train_mode():
            nd.counted(np.zeros(2), table[:, 1])
        assert table.tolist() == [[0, 1], [0, 1]]

    @pytest.mark.parametrize("step", [1, 2])
    def test_a_read_only_state_is_refused_only_if_it_would_change(self, step):
        count = np.ones(2 * step)[::step]
        count.setflags(write=False)
        assert nd.counted(np.ones(2), count).tolist() == [2, 2]
        with autograd.train_mode(), pytest.raises(ophost.ReadOnlyError, match="updates count"):
            nd.counted(np.ones(2), count)

    def test_setting_an_item_of_aux_is_not_lost(self):
        def forward(self, is_train, req, in_data, out_data, aux):
            aux[0] = aux[0] + 1

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            aux[0] = aux[0].asnumpy() * 10

        classic("tally", forward, backward, list_auxiliary_states=lambda self: ["count"])
        count = nd.zeros(1)
        gradient_of(lambda x: nd.tally(x, count), [0])
        assert listed(count) == [10]


class Apply(ArrayOp):
    amount: Any = None

    def forward(self, data):
        return data + self.amount[0]


class TestParameters:
    def test_changing_a_list_afterwards_does_not_change_the_cached_operator(self):
        register("apply")(Apply)
        for make in (lambda: [1], lambda: {0: 1}):
            amount = make()
            nd.apply(np.zeros(1), amount=amount)
            amount[0] = 2
            assert nd.apply(np.zeros(1), amount=make()) == 1

    def test_objects_that_print_alike_are_told_apart(self):
        register("apply")(Apply)
        table = type("Table", (list,), {"__str__": lambda self: "a table"})
        assert [nd.apply(np.zeros(1), amount=table([n])) for n in (1, 2)] == [1, 2]

    @pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
    def test_props_can_be_copied(self, duplicate):
        pooling = duplicate(ophost.current_host().describe("Pooling").cls(kernel="(2, 2)"))
        assert (pooling.kernel, pooling.kwargs) == ((2, 2), {"kernel": "(2, 2)"})
        assert duplicate(CustomOpProp(False)).needTopGrad is False


class TestNumPyCalls:
    def test_any_layout_and_any_way_of_calling_agree(self):
        data, weight = np.arange(6.0).reshape(2, 3), np.ones((1, 3))
        options = {"num_hidden": 1, "no_bias": True}
        for result in (
            nd.FullyConnected(data, weight, **options),
            nd.FullyConnected(data, weight=weight, **options),
            nd.FullyConnected(np.asfortranarray(data), weight.astype(">f8"), None, **options),
        ):
            assert type(result) is np.ndarray and result.tolist() == [[3], [12]]
        assert type(nd.FullyConnected(data, weight=nd.from_numpy(weight), **options)) is nd.NDArray

    def test_an_in_place_operator_writes_straight_into_its_input(self):
        data, was_direct = np.ones(3), []

        def forward(self, given, *, call):
            was_direct.append(np.shares_memory(call.output(), data))
            return np.add(given, 1, out=call.output())

        define("bump", forward=forward, writes_everything=True, inplace=(("data", "output"),))
        assert nd.bump(data, out=data) is data
        nd.bump(data[:2], out=data[1:])
        assert data.tolist() == [2, 3, 3] and was_direct == [True, False]


@pytest.mark.parametrize("runs_backward", [True, False])
@pytest.mark.parametrize("name", ["kept", "tanh", "cube"])
def test_a_recording_is_freed_without_the_garbage_collector(name, runs_backward):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.arrays = [*in_data, *out_data]
        square_forward(self, is_train, req, in_data, out_data, aux)

    classic("kept", forward, square_backward)
    ophost.composite("cube")(lambda data: data * data * data)
    x, function = variable([1, 2]), getattr(nd, name)
    gradient_of(lambda x: function(x + 1), [1, 2])  # compiling may leave cycles of its own
    gc.disable()
    try:
        with autograd.record():
            middle = function(x + 1)
            y = function(middle)
        memory = weakref.ref(middle._storage)
        del middle
        if runs_backward:
            y.backward()
        else:
            del y
        assert memory() is None
    finally:
        gc.enable()
