"""Random graphs, users' ops included, give one result by every way of running them."""

import contextlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from samediff import CompilerOptions, DynamicCustomOp, Engine, SameDiff, SameDiffError, wrap_jax
from samediff.compiler.options import PASS_NAMES
from tests.inference.support import batches, normal
from tests.onnx_.kit import runtime

TIME, WIDTH = 4, 8


def leaky(slope):
    """Each call defines another class of one name."""

    class Leaky(DynamicCustomOp):
        op_name = "leaky_on_every_path"

        def lower(self, x):
            return jnp.where(x > 0, x, slope * x)

    return Leaky.of


class Elu(DynamicCustomOp):
    op_name, onnx_name = "elu_on_every_path", "Elu"

    def lower(self, x):
        return jax.nn.elu(x)


def rolled(shift, axis):
    return wrap_jax(lambda x: jnp.roll(x, shift, axis), name="rolled_on_every_path")


def attention(sd, a, b, n):
    mask = np.tri(TIME, dtype=bool) if n % 2 else np.ones((TIME, TIME), bool)
    scores = sd.layers.dense(a, WIDTH) @ b.transpose(0, 2, 1) / WIDTH
    return sd.nn.softmax(sd.array.where(mask, scores, -np.inf)) @ b


def recurrence(sd, a, b, n):
    w = sd.var(f"w{len(sd.variables())}", normal(WIDTH, WIDTH, seed=n) / WIDTH)

    def step(h, x):
        return (h := sd.math.tanh(h @ w + x)), h

    return sd.scan(step, b[:, 0], a.transpose(1, 0, 2), reverse=n % 2 == 0)[1].transpose(1, 0, 2)


def convolution(sd, a, b, n):
    y = sd.layers.conv(a.transpose(0, 2, 1), WIDTH, 1 + n % 3, padding_mode="same_upper")
    return sd.layers.batch_norm(y).transpose(0, 2, 1)


def unit_length(sd, a, b, n):
    large = sd.layers.dense(a, WIDTH) * 8 * 8 * 8
    return large / sd.math.sqrt((large * large).sum(-1, keepdims=True) + 1e5)


def waves(sd, a, b, n):
    positions = sd.array.arange(1000.0 * n, 1000.0 * n + TIME)[:, None]
    return a * sd.math.cos(positions @ sd.var(f"f{len(sd.variables())}", np.ones((1, WIDTH))))


# Each takes two earlier values [batch, TIME, WIDTH] and a small number, and gives another such.
STEPS = {
    "dense": lambda sd, a, b, n: sd.layers.dense(
        a, WIDTH, activation=[None, "relu", "gelu_erf"][n % 3]
    ),
    "sum": lambda sd, a, b, n: a + b / (1 + n),
    "gate": lambda sd, a, b, n: sd.nn.swish(a) * sd.math.tanh(b),
    "product": lambda sd, a, b, n: a * b / 4,
    "norm": lambda sd, a, b, n: sd.nn.layer_norm(a, axis=1 + n % 2, epsilon=0.1),
    "log of softmax": lambda sd, a, b, n: sd.math.log(sd.nn.softmax(a, 1 + n % 2)) / 2,
    "running sum": lambda sd, a, b, n: sd.math.cumsum(a, n % 3, reverse=n > 2) / 4,
    "centre": lambda sd, a, b, n: a - b.mean(n % 3, keepdims=True),
    "flip": lambda sd, a, b, n: sd.array.flip(a, n % 3),
    "join": lambda sd, a, b, n: sd.array.concatenate([a[:, n % TIME :], b[:, : n % TIME]], 1),
    "merged rows": lambda sd, a, b, n: sd.layers.dense(a.reshape(-1, WIDTH), WIDTH).reshape(
        -1, TIME, WIDTH
    ),
    "sort": lambda sd, a, b, n: sd.array.sort(a, n % 3),
    "by the size": lambda sd, a, b, n: a * (1 + (sd.array.size(a, 0) == n)),
    "branch": lambda sd, a, b, n: sd.cond(sd["flag"], lambda: a - b, lambda: sd.math.sin(b)),
    "gradient": lambda sd, a, b, n: sd.grad(sd.math.sin(a) * sd.math.tanh(a), a),
    "a class": lambda sd, a, b, n: leaky(n / 8)(a),
    "a class with an ONNX name": lambda sd, a, b, n: Elu.of(a),
    "a function": lambda sd, a, b, n: rolled(1 + n % 2, n % 3)(a),
    "attention": attention,
    "recurrence": recurrence,
    "convolution": convolution,
    "unit length": unit_length,
    "waves": waves,
}
numbers = st.integers(0, 5)
programs = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), numbers, numbers), min_size=3, max_size=7
)


def served(engine, feeds):
    return engine.create_execution_context().execute(feeds)["y"]


@contextlib.contextmanager
def unless_refused(reason):
    try:
        yield
    except SameDiffError as error:
        assert reason in str(error)


@settings(max_examples=max(8, settings.default.max_examples))
@given(programs, st.booleans())
def test_every_path_agrees(program, flag):
    sd, feeds = SameDiff(), {"x": normal(3, TIME, WIDTH), "flag": np.array(flag)}
    values = [sd.placeholder("x", ("batch", TIME, WIDTH))]
    sd.placeholder("flag", (), bool)
    for name, other, n in program:
        values.append(STEPS[name](sd, values[-1], values[-1 - other % len(values)], n))
    y = (+values[-1]).rename("y")

    sd.compiler_options = CompilerOptions(tf32=False, disabled_passes=PASS_NAMES)
    exact = y.eval(feeds)
    sd.compiler_options = CompilerOptions(tf32=False)
    scale = max(1, np.abs(exact).max())
    found = {"eval": y.eval(feeds), "to_jax": sd.to_jax(list(feeds), y)(*feeds.values())}
    found["engine"] = served(engine := sd.build_engine(y), feeds)
    with tempfile.TemporaryDirectory() as folder:
        sd.save(f"{folder}/graph")
        engine.save(f"{folder}/engine")
        found["a loaded graph"] = SameDiff.load(f"{folder}/graph")["y"].eval(feeds)
        found["a loaded engine"] = served(Engine.load(f"{folder}/engine"), feeds)
    with unless_refused("cannot run on padding: on samples"):
        profile = {"x": batches(3, 4, 4, TIME, WIDTH)}
        found["padded"] = served(sd.build_engine(y, [profile], batch_dim="batch"), feeds)
    with unless_refused("no form in ONNX"):
        found["onnxruntime"] = runtime(sd.to_onnx([y]))(feeds)["y"]
    for path, result in found.items():
        assert_allclose(result, exact, 0, 1e-4 * scale, equal_nan=False, err_msg=path)
    for precision, tolerance in [("float16", 0.01), ("bfloat16", 0.08)]:
        result = served(sd.build_engine(y, precision=precision), feeds)
        assert_allclose(result, exact, 0, tolerance * scale, equal_nan=False, err_msg=precision)
