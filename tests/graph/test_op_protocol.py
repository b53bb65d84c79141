"""A user's op is as good as a built-in one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from samediff import DynamicCustomOp, SameDiffError, wrap_jax
from samediff.ops import StopGradient
from samediff.testing import check_gradients


class Cube(DynamicCustomOp):
    op_name = "protocol_cube"

    def lower(self, x):
        return x**3

    def do_diff(self, gradients):
        return [3 * self.arg(0) ** 2 * gradients[0]]


class JavaStyle(DynamicCustomOp):
    op_name = "protocol_java"

    def lower(self, a, b):
        return a * b

    def doDiff(self, gradients):
        return [gradients[0] * self.arg(1), None]

    def calculateOutputDataTypes(self, input_types):
        return input_types[:1]

    def calculateOutputShape(self, input_shapes):
        return input_shapes[1:]


class Top(DynamicCustomOp):
    """Two outputs, attributes of each type, and no rules."""

    op_name = "protocol_top"
    count: int
    factor: float = 1.0
    negate: bool = False
    dtype: np.dtype = np.dtype("int32")

    def lower(self, x):
        values, indices = jax.lax.top_k(-x if self.negate else x, self.count)
        return jnp.sin(values) * self.factor + jnp.zeros(self.count), indices.astype(self.dtype)


def test_gradients_to_any_order_with_and_without_a_rule():
    x = np.array([[0.3, -1.2, 0.8], [2.0, 0.1, 0.7]])
    check_gradients(lambda sd, x: Cube(sd, x).output_variable(), x, order=3)
    check_gradients(lambda sd, x: Top(sd, x, count=2).output_variables(), x, order=3)


def test_types_follow_from_lower(sd):
    values, indices = Top(sd, sd.placeholder("x", ("batch", None, 5)), count=2).output_variables()
    assert (values.shape, values.dtype, indices.dtype) == (("batch", None, 2), "float32", "int32")
    assert values.eval({"x": np.ones((1, 3, 5))}).dtype == np.float32
    head = wrap_jax(lambda x: x[:5])(sd.placeholder("y", ("n",)))
    assert head.shape == (None,)


def test_both_spellings_work_on_every_op(sd):
    a, b = sd.var("a", 2.0), sd.var("b", [3.0, 4.0])
    op = JavaStyle(sd, a, b, name="product")
    assert [g.eval().tolist() for g in sd.grad("product", [a, b])] == [7, [0, 0]]
    assert op.do_diff([b])[1] is op.doDiff([b])[1] is None
    assert op.calculate_output_shape([(), (9,)]) == [(9,)]
    tanh = sd.math.tanh(a).op
    assert (tanh.opName(), tanh.onnxName(), tanh.tensorflowName()) == ("tanh", "Tanh", "Tanh")
    assert tanh.calculateOutputDataTypes([np.dtype("float16")]) == ["float16"]
    assert_allclose(tanh.doDiff([a])[0].eval(), 2 / np.cosh(2) ** 2, rtol=1e-5)


def test_the_builder_and_the_argument_views(sd):
    builder = DynamicCustomOp.builder("protocol_top").add_inputs(sd.constant([1.0, 0.0, 2.0]))
    builder.add_integer_arguments(1).add_floating_point_arguments(2).add_boolean_arguments(True)
    op = builder.add_data_type_arguments("int16").build()
    assert (op.i_args, op.t_args, op.b_args, op.d_args) == ((1,), (2.0,), (True,), ("int16",))
    assert op.output_variables()[1].eval() == [1]
    total = DynamicCustomOp.builder("sum").add_inputs(sd.array.ones((2, 3, 4)))
    assert_array_equal(total.add_integer_arguments(0, 2).build().output_variable().eval(), [8] * 3)
    with pytest.raises(SameDiffError, match="Did you mean 'tanh'"):
        DynamicCustomOp.builder("tanhh")


def test_stop_gradient(sd):
    op = StopGradient(sd, sd.constant([1, 2], dtype="int8"))
    assert (op.op_name, op.tensorflow_name, op.onnx_name) == ("stop_gradient", "StopGradient", None)
    assert op.calculateOutputDataTypes([np.dtype(bool)]) == [bool]
    assert_array_equal(op.output_variable().eval(), np.int8([1, 2]), strict=True)
    assert_array_equal(op.doDiff([op.arg(0)])[0].eval(), [0, 0])


def test_the_default_gradient_runs_the_op_once(sd):
    calls = []

    @jax.custom_vjp
    def counted(x):
        return x

    def forward(x):
        jax.debug.callback(lambda: calls.append(1))
        return x * 2, None

    counted.defvjp(forward, lambda _, g: (g * 2,))
    x = sd.placeholder("x", ())
    y = wrap_jax(counted)(x)
    assert list(sd.output({x: 3}, y, sd.grad(y * y, x)).values()) == [6, 24]
    jax.effects_barrier()
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda g: g, "must return a list of 1"),
        (lambda g: [g, g], "must return a list of 1"),
        (lambda g: [np.ones(3)], "a ndarray"),
        (lambda g: [g.astype("float16")], "dtype float16"),
        (lambda g: [g[:2]], r"shape \(2,\)"),
        (lambda g: [g.missing], "do_diff of the protocol_faulty .* failed"),
    ],
)
def test_what_a_rule_returns_is_checked(sd, rule, message):
    class Faulty(Cube):
        op_name = "protocol_faulty"

        def do_diff(self, gradients):
            return rule(gradients[0])

    x = sd.var("x", [1.0, 2.0, 3.0])
    y, listed = Faulty(sd, x).output_variable(), len(sd.variables())
    with pytest.raises(SameDiffError, match=message):
        sd.grad(y, x)
    assert len(sd.variables()) == listed


def test_declared_types_are_held_to(sd):
    y = JavaStyle(sd, sd.var("a", [1.0, 2.0]), sd.var("b", 3.0)).output_variable()
    with pytest.raises(SameDiffError, match=r"declares float32\[\], but lower gave float32\[2\]"):
        y.eval()


def test_misuse_is_explained(sd):
    x = sd.var("x", [1.0])
    for call, message in (
        (lambda: Cube(x), "graph comes first"),
        (lambda: Cube(sd, x, x), "takes 1 inputs, but got 2"),
        (lambda: Top(sd, x), "needs the attribute 'count'"),
        (lambda: Top(sd, x, cont=1), "Did you mean 'count'"),
        (lambda: Top(sd, x, count=x), "pass variables as inputs"),
        (lambda: Top(sd, x, count=4), "Cannot make 'protocol_top' at .*test_op_protocol"),
        (lambda: setattr(Cube(sd, x), "power", 2), "immutable"),
        (lambda: type("Add", (DynamicCustomOp,), {"op_name": "add"}), "built-in"),
        (lambda: type("Mine", (DynamicCustomOp,), {"op_name": "sd_mine"}), "like 'my_mine'"),
        (lambda: type("Own", (Cube,), {"prepare": print}), "Every op has 'prepare'"),
        (lambda: type("Own", (Cube,), {"_create": print}), "Every op has '_create'"),
        (lambda: type("Own", (Cube,), {"__annotations__": {"key": int}}), "Every op has 'key'"),
        (lambda: type("Nameless", (Cube,), {})(sd, x), "needs a class field"),
    ):
        with pytest.raises(SameDiffError, match=message) as caught:
            call()
        assert caught.value.__cause__ is None


def test_wrapped_functions_take_attributes_and_give_tuples(sd):
    @wrap_jax
    def both(x, *, key=1.0):
        return x * key, x + key

    x = sd.var("x", 2.0)
    assert [(y.eval(), sd.grad(y, x).eval()) for y in both(x, key=3.0)] == [(6, 3), (5, 1)]
