"""CustomOpProp and CustomOp, as people really write them."""

import gc
import traceback
import weakref

import numpy as np
import pytest

import ophost
from ophost import CustomOp, CustomOpProp, autograd, nd
from support import classic, gradient_of, listed, square_backward, square_forward, variable

pytestmark = pytest.mark.usefixtures("host")


def call(name, /, *inputs, **params):
    return nd.Custom(*inputs, op_type=name, **params)


def test_an_operator_is_reached_by_op_type_and_by_name_on_either_kind_of_array():
    classic("sq", square_forward, square_backward)
    assert listed(call("sq", nd.array([3]))) == listed(nd.sq(nd.array([3]))) == [9]
    assert gradient_of(nd.sq, [3, -1]) == [6, -2]
    plain = nd.sq(np.array([1.5]))
    assert type(plain) is np.ndarray and plain.dtype == np.float64 and plain.tolist() == [2.25]


class TestSpellings:
    def test_either_is_overridden_called_and_reached_by_super(self):
        class Camel(CustomOpProp):
            def listArguments(self):
                return [*super().list_arguments(), "camel"]

        class Snake(Camel):
            def list_arguments(self):
                return [*super().listArguments(), "snake"]

        class Mixin:
            def listOutputs(self):
                return ["mixed"]

        class Both(Mixin, Snake):
            pass

        assert Both().listArguments() == Both().list_arguments() == ["data", "camel", "snake"]
        assert Both().list_outputs() == ["mixed"]
        assert Camel().list_arguments() == ["data", "camel"]

    def test_defining_both_is_an_error(self):
        with pytest.raises(ophost.ContractError, match="both infer_shape and inferShape"):
            type("Prop", (CustomOpProp,), {"infer_shape": id, "inferShape": id})

    def test_need_top_grad(self):
        class Attribute(CustomOpProp):
            needTopGrad = False

        class Method(CustomOpProp):
            def needTopGrad(self):
                return False

        assert CustomOpProp().needTopGrad is CustomOpProp().need_top_grad is True
        for prop in (CustomOpProp(False), CustomOpProp(needTopGrad=False), Attribute()):
            assert prop.needTopGrad is prop.need_top_grad is prop.need_top_grad_ is False
        assert Method().declareBackwardDependency([0], [1], [2]) == [1, 2]


class TestErrors:
    def test_an_authors_exception_keeps_its_type_and_the_next_call_works(self):
        def forward(self, is_train, req, in_data, out_data, aux):
            if in_data[0].asscalar() < 0:
                raise KeyError("boom")
            self.assign(out_data[0], req[0], 1)

        classic("moody", forward)
        with autograd.record(), pytest.raises(KeyError, match="boom") as caught:
            call("moody", nd.array([-1]))
        text = "".join(traceback.format_exception(caught.value))
        assert "'moody'" in text and 'raise KeyError("boom")' in text
        assert listed(call("moody", nd.array([1]))) == [1]

    @pytest.mark.parametrize(
        "method", ["__init__", "list_outputs", "infer_shape", "infer_type", "create_operator"]
    )
    def test_so_does_one_from_the_prop(self, method):
        def fail(self, *args):
            raise ValueError("boom")

        classic("bad", square_forward, **{method: fail})
        with pytest.raises(ValueError, match=r"(?s)boom.*'bad'"):
            call("bad", nd.ones(1))

    def test_a_failed_backward_changes_no_gradient(self):
        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            raise KeyError("boom")

        classic("bad", square_forward, backward)
        x, w = variable([1]), variable([2], "add")
        with autograd.record():
            y = nd.bad(x) * w
        with pytest.raises(KeyError, match=r"(?s)boom.*backward of operator 'bad'"):
            y.backward()
        assert listed(w.grad) == [0]
        assert not autograd.is_training()

    def test_a_missing_parameter_of_forward_shows_the_signature(self):
        classic("short", lambda self, req, in_data, out_data, aux: None)
        with pytest.raises(TypeError, match=r"short.*\(self, is_train, req, in_data, out_data"):
            call("short", nd.ones(1))

    @pytest.mark.parametrize(
        "forward",
        [
            lambda self, train, how, xs, ys, states: self.assign(ys[0], how[0], xs[0]),
            lambda self, aux, out_data, in_data, req, is_train: in_data[0].copyto(out_data[0]),
            lambda self, **given: given["in_data"][0].copyto(given["out_data"][0]),
        ],
    )
    def test_renamed_and_reordered_parameters_work(self, forward):
        classic("same", forward)
        assert listed(call("same", nd.array([4]))) == listed(call("same", nd.array([4]))) == [4]

    @pytest.mark.parametrize(
        "members, complaint",
        [
            ({"need_top_grad": False}, r"out_grad\[0\].*need_top_grad=True"),
            (
                {"declare_backward_dependency": lambda self, grads, xs, ys: grads},
                r"in_data\[0\] \(data\).*declare_backward_dependency",
            ),
        ],
    )
    def test_reading_an_undeclared_array_names_it(self, members, complaint):
        classic("sq", square_forward, square_backward, **members)
        with pytest.raises(ophost.ContractError, match=f"sq: .*{complaint}"):
            gradient_of(nd.sq, [3])

    def test_unknown_operator_and_missing_input(self):
        classic("subtract2", square_forward, list_arguments=lambda self: ["a", "b"])
        with pytest.raises(ophost.UnknownOperatorError, match="Did you mean 'subtract2'"):
            call("subtrat2", nd.ones(1))
        with pytest.raises(ophost.InputError, match=r"subtract2: .*missing b"):
            call("subtract2", nd.ones(1))
        with pytest.raises(ophost.InputError, match="argument 1 should be an input"):
            call("subtract2", [1, 2])

    @pytest.mark.parametrize(
        "members",
        [
            {"infer_shape": lambda self, shapes: None},
            {"infer_shape": lambda self, shapes: (shapes, shapes[0])},
            {"infer_shape": lambda self, shapes: (shapes, [])},
            {"list_outputs": lambda self: "output"},
            {"create_operator": lambda self, *args: None},
            {"declare_backward_dependency": lambda self, *ids: [7]},
        ],
    )
    def test_a_malformed_answer_is_named(self, members):
        classic("odd", square_forward, **members)
        with pytest.raises(ophost.ContractError, match=f"odd: {next(iter(members))}"):
            call("odd", nd.ones(1))


class TestParameters:
    @pytest.fixture
    def seen(self):
        seen = []
        classic("p", square_forward, __init__=lambda self, **given: seen.append(self.kwargs))
        return seen

    def test_they_arrive_as_text(self, seen):
        call("p", nd.ones(1), flag=False, n=8, t=(1, 2), z=None, name="ignored")
        assert seen == [{"flag": "False", "n": "8", "t": "(1, 2)", "z": "None"}]

    def test_equal_values_of_other_types_are_not_confused(self, seen):
        values = [1, 1.0, True, "1", (1,), (1.0,), (True,), [1], 0.0, -0.0, np.float32(1)]
        for value in values * 2:
            call("p", nd.ones(1), v=value)
        assert [each["v"] for each in seen] == list(map(str, values))

    def test_a_long_array_arrives_whole(self):
        seen = []
        classic("p", square_forward, __init__=lambda self, table: seen.append(table))
        table = np.random.default_rng(0).normal(size=2000)
        call("p", nd.ones(1), table=table)
        np.testing.assert_array_equal(np.array(seen[0][1:-1].split(), float), table)

    def test_a_misspelt_or_missing_one_is_refused(self):
        classic("p", square_forward, __init__=lambda self, alpha: None)
        with pytest.raises(ophost.ParameterError, match=r"'alpah'\. Did you mean 'alpha'"):
            call("p", nd.ones(1), alpah=1)
        with pytest.raises(ophost.ParameterError, match="alpha is required"):
            call("p", nd.ones(1))

    def test_a_prop_may_read_only_kwargs(self):
        shape = lambda self, shapes: (shapes, [[int(self.kwargs["n"])]])  # noqa: E731
        classic("p", lambda *args: None, inferShape=shape)
        assert call("p", nd.ones(1), n=3).shape == (3,)

    def test_inputs_are_matched_by_name(self):
        def forward(self, is_train, req, in_data, out_data, aux):
            self.assign(out_data[0], req[0], in_data[0] - in_data[1])

        classic("sub", forward, list_arguments=lambda self: ["a", "b"])
        one, ten = nd.array([1]), nd.array([10])
        assert listed(call("sub", b=one, a=ten)) == listed(call("sub", ten, b=one)) == [9]
        with pytest.raises(ophost.InputError, match="a is given twice"):
            call("sub", ten, a=one)


class TestShapesAndTypes:
    def test_a_data_dependent_shape(self):
        def forward(self, is_train, req, in_data, out_data, aux):
            self.where = np.flatnonzero(in_data[0].asnumpy())
            self.assign(out_data[0], req[0], in_data[0].asnumpy()[self.where])

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            in_grad[0][self.where] = out_grad[0]

        classic("nonzero", forward, backward, infer_shape=lambda self, s: (s, [[-1]]))
        assert listed(nd.nonzero(nd.array([1, 0, 2]))) == [1, 2]
        assert nd.nonzero(nd.zeros(3)).shape == (0,)
        assert gradient_of(nd.nonzero, [1, 0, 2]) == [1, 0, 1]

    @pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int32, np.uint8])
    def test_the_output_follows_infer_type(self, dtype):
        classic("sq", square_forward, infer_type=lambda self, types: (types, [dtype], []))
        assert nd.sq(nd.array([3])).dtype is dtype

    def test_given_arrays_are_held_to_inference(self):
        members = {"list_arguments": lambda self: ["data", "weight"]}
        classic(
            "f", square_forward, infer_shape=lambda self, s: ([s[0], s[0][1:]], s[:1]), **members
        )
        with pytest.raises(ophost.ShapeError, match=r"f: weight should be \(3,\), but is \(2,\)"):
            nd.f(nd.ones((2, 3)), nd.ones(2))

    def test_what_create_operator_is_given_survives_being_edited(self):
        seen = []

        class Op(CustomOp):
            forward = square_forward

        def create_operator(self, ctx, shapes, dtypes):
            seen.append((ctx, [list(shape) for shape in shapes], dtypes.copy()))
            shapes[0].pop()
            return Op()

        classic("sq", None, create_operator=create_operator)
        for _ in range(2):
            nd.sq(nd.ones((2, 3), dtype="float16"))
        assert seen == [(ophost.cpu(), [[2, 3]], [2])] * 2


class TestRightByDefault:
    @pytest.mark.parametrize("size", [4, 100_000])
    def test_an_unwritten_output_shows_no_stale_memory(self, size):
        classic("lazy", lambda *args: None)
        for _ in range(3):
            out = nd.lazy(nd.ones(size))
            assert not out.asnumpy().any()
            out[:] = 7

    def test_a_missing_backward_is_an_error_unless_declared(self):
        classic("sq", square_forward)
        with pytest.raises(ophost.GradientError, match="defines no backward"):
            gradient_of(nd.sq, [3])
        classic("sq", square_forward, non_differentiable=("data",))
        assert gradient_of(nd.sq, [3]) == [0]

    def test_add_holds_though_backward_ignores_req(self):
        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            in_grad[0][:] = 2 * in_data[0]

        classic("sq", square_forward, backward)
        x = variable([3], "add")
        for _ in range(2):
            with autograd.record():
                y = nd.sq(x)
            y.backward()
        assert listed(x.grad) == [12]

    def test_setting_a_list_item_is_not_lost(self):
        def forward(self, is_train, req, in_data, out_data, aux):
            out_data[0] = in_data[0] * 3

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            in_grad[0] += out_grad[0] * 3

        classic("triple", forward, backward)
        assert listed(nd.triple(nd.ones(1))) == gradient_of(nd.triple, [1]) == [3]

    @pytest.mark.parametrize(
        "overwrite",
        [
            lambda x, y: x.__setitem__(..., 10),
            lambda x, y: x.reshape(1, 1).__iadd__(1),
            lambda x, y: nd.ones(1).copyto(y),
            lambda x, y: np.from_dlpack(x).fill(10),
        ],
    )
    def test_overwriting_a_saved_array_is_an_error(self, overwrite):
        classic("sq", square_forward, square_backward)
        x = variable([3])
        with autograd.record():
            y = nd.sq(x)
        overwrite(x, y)
        with pytest.raises(ophost.GradientError, match=r"sq: backward needs (data|output)"):
            y.backward()

    def test_exposed_memory_is_copied_and_a_mere_reader_does_no_harm(self):
        classic("sq", square_forward, square_backward)
        mine = np.array([3], np.float32)
        x = nd.from_numpy(mine)
        x.attach_grad()
        with autograd.record():
            y = nd.sq(x)
        mine[0] = 10
        assert np.from_dlpack(y).tolist() == [9]
        y.backward()
        assert listed(x.grad) == [6]

    @pytest.mark.parametrize(
        "spoil",
        [
            lambda x: x.__setitem__(slice(None), 0),
            lambda x: x[0].__imul__(0),
            lambda x: np.asarray(x).fill(0),
            lambda x: nd.zeros(2).copyto(x),
            lambda x: CustomOp().assign(x, "add", 1),
        ],
    )
    def test_inputs_are_read_only(self, spoil):
        classic("vandal", lambda self, is_train, req, in_data, out_data, aux: spoil(in_data[0]))
        x = nd.array([1, 2])
        with pytest.raises(ValueError, match="read-only"):
            nd.vandal(x)
        assert listed(x) == [1, 2]

    def test_only_declared_dependencies_stay_alive(self):
        classic("sq", square_forward, declare_backward_dependency=lambda self, g, xs, ys: g)
        gc.disable()
        try:
            with autograd.record():
                middle = nd.sq(variable([1]))
                memory = weakref.ref(middle._data)
                last = nd.sq(middle)
            del middle
            assert memory() is None and listed(last) == [1]
        finally:
            gc.enable()

    def test_assign(self):
        assign, out = CustomOp().assign, nd.ones((2, 3))
        assign(out, "null", 5)
        assign(out[0], "add", np.arange(3.0))
        assert listed(out) == [[1, 2, 3], [1, 1, 1]]
        assign(out, "inplace", nd.array([4, 5, 6]))
        assert listed(out) == [[4, 5, 6]] * 2
        with pytest.raises(ophost.ShapeError, match=r"\(2,\) to shape \(2, 3\)"):
            assign(out, "write", np.ones(2))
        with pytest.raises(ophost.ContractError, match="req should be"):
            assign(out, ["write"], 0)


class TestHabits:
    def test_each_call_has_its_own_state(self):
        def forward(self, is_train, req, in_data, out_data, aux):
            self.x = in_data[0].asnumpy()
            self.assign(out_data[0], req[0], self.x**2)

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            self.assign(in_grad[0], req[0], 2 * self.x * out_grad[0])

        classic("sq", forward, backward)
        assert gradient_of(lambda x: nd.sq(nd.sq(x)), [2]) == [32]

    def test_auxiliary_states_change_in_both_passes(self):
        def forward(self, is_train, req, in_data, out_data, aux):
            assert not autograd.is_recording()
            aux[0][:] += 1 if is_train else 100

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            aux[0] += 10

        classic("count", forward, backward, list_auxiliary_states=lambda self: ["calls"])
        calls = nd.zeros(1)
        assert gradient_of(lambda x: nd.count(x, calls), [1]) == [0]
        nd.count(nd.ones(1), calls=calls)
        assert listed(calls) == [111]

    def test_requests_tell_which_gradients_are_wanted(self):
        seen = []
        backward = lambda self, req, *arrays: seen.append(req)  # noqa: E731
        classic("two", square_forward, backward, list_arguments=lambda self: ["data", "label"])
        gradient_of(lambda x: nd.two(x, nd.ones(1)), [1])
        assert seen == [["write", "null"]]

    def test_an_operator_may_record_its_own_tape(self):
        def forward(self, is_train, req, in_data, out_data, aux):
            self.x = in_data[0]
            self.x.attach_grad()
            with autograd.record():
                self.y = self.x * self.x * self.x
                out_data[0][:] = self.y

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            self.y.backward(out_grad[0])
            self.assign(in_grad[0], req[0], self.x.grad)

        classic("cube", forward, backward)
        assert gradient_of(lambda x: nd.cube(x) * 2, [2]) == [24]

    def test_a_custom_operator_may_have_a_built_ins_name_and_call_it(self):
        def forward(self, is_train, req, in_data, out_data, aux):
            self.assign(out_data[0], req[0], nd.relu(in_data[0]) + 1)

        classic("relu", forward)
        assert listed(call("relu", nd.array([-1]))) == [1]
        assert listed(nd.relu(nd.array([-1]))) == [0]
