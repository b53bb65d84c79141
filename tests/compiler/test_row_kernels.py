"""Norms, softmaxes and sums as generated kernels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samediff import CompilerOptions, SameDiff, SameDiffError
from tests.compiler.host_cuda import checking_launches, running_kernels
from tests.compiler.own_kernels import DTYPES, SPECIALS, array, at_any_size, check, with_gradients
from tests.compiler.support import compilation, op_names, optimised_ops
from tests.targets import H100, MI300, compiling_for


def residual_norm(sd, *shape, special=None):
    x = array(sd, *shape, special=special) + array(sd, *shape)
    return sd.nn.layer_norm(x, array(sd, shape[-1]), array(sd, shape[-1]))


def cross_entropy(sd, *shape, special=None, **options):
    labels = np.arange(np.prod(shape[:-1])).reshape(shape[:-1]) * 7 % max(shape[-1], 1)
    labels = sd.var("labels", labels.astype("int32"))
    logits = array(sd, *shape, special=special)
    return sd.loss.softmax_cross_entropy(logits, labels, reduction="none", **options)


LAYERS = {
    "residual norm": residual_norm,
    "cross-entropy": cross_entropy,
    "rms norm": lambda sd, *shape, special: sd.nn.rms_norm(
        array(sd, *shape, special=special), array(sd, shape[-1])
    ),
    "softmax": lambda sd, *shape, special: sd.nn.softmax(array(sd, *shape, special=special) * 3),
    "bias and gelu": lambda sd, *shape, special: sd.nn.gelu_erf(
        array(sd, *shape, special=special) + array(sd, shape[-1])
    ),
}


@pytest.mark.parametrize(
    ("layer", "dtype", "shape"),
    [
        ("residual norm", "bfloat16", (2, 5, 96)),
        ("cross-entropy", "float32", (3, 101)),
        pytest.param("residual norm", "float16", (3, 3072), marks=pytest.mark.slow),
        pytest.param("residual norm", "float64", (15, 520), marks=pytest.mark.slow),
        pytest.param("cross-entropy", "bfloat16", (2, 50304), marks=pytest.mark.slow),
        pytest.param("softmax", "float32", (2, 17001), marks=pytest.mark.slow),
    ],
)
def test_layers_and_their_gradients(layer, dtype, shape):
    y = LAYERS[layer](SameDiff(dtype=dtype), *shape, special=None)
    assert check(with_gradients(y))["row_kernel"]


@pytest.mark.slow
@given(
    st.sampled_from(sorted(LAYERS)),
    DTYPES,
    st.lists(st.sampled_from([0, 1, 2, 3, 3, 7, 8]), min_size=1, max_size=2),
    st.sampled_from([1, 3, 8, 9, 24, 49, 100, 264, 777]),
    SPECIALS,
)
def test_any_size_and_any_number(layer, dtype, leading, width, special):
    y = LAYERS[layer](SameDiff(dtype=dtype), *leading, width, special=special)
    kernels = check(with_gradients(y))
    assert bool(kernels) == (min(np.prod(leading), width) > 1)


STEPS = {
    "norm": lambda sd, x, other: sd.nn.layer_norm(x),
    "softmax": lambda sd, x, other: sd.nn.softmax(x),
    "peak": lambda sd, x, other: x - x.max(-1, keepdims=True),
    "sum": lambda sd, x, other: x * sd.math.tanh(other.sum(-1))[..., None],
    "sum, spread the other way": lambda sd, x, other: x + other.mean(-1)[..., None, :],
    "mean of the rows": lambda sd, x, other: x - other.mean(0),
    "gate": lambda sd, x, other: x * sd.nn.sigmoid(other),
    "select": lambda sd, x, other: sd.array.where(other > 0.1, x, other),
    "bias": lambda sd, x, other: x + array(sd, x.shape[-1]),
    "factor of each row": lambda sd, x, other: x * array(sd, *x.shape[:-1], 1),
    "product": lambda sd, x, other: x @ array(sd, x.shape[-1], x.shape[-1]) / 3,
    "transpose": lambda sd, x, other: x + other.transpose(*range(x.ndim - 2), -1, -2),
    "flip": lambda sd, x, other: x + other[::-1],
}


@pytest.mark.slow
@given(
    st.sampled_from([(6, 6), (4, 4, 4), (1, 5, 5)]),
    st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 9)), min_size=2, max_size=7),
)
def test_random_graphs_whose_axes_all_look_alike(shape, steps):
    sd = SameDiff(dtype="float64")
    values = [array(sd, *shape)]
    for name, other in steps:
        values.append(STEPS[name](sd, values[-1], values[other % len(values)]))
    assert check(with_gradients(sd.nn.rms_norm(values[-1])))["row_kernel"]


@pytest.mark.slow
def test_no_race_and_no_wrong_address():
    for y in (residual_norm(SameDiff(), 15, 520), cross_entropy(SameDiff(), 2, 17001)):
        check(with_gradients(y), running=checking_launches)


def test_a_blocks_backward_pass_reads_only_the_sum_that_the_norm_read():
    sd = SameDiff(dtype="bfloat16")
    y = sd.layers.dense(residual_norm(sd, 2048, 512), 512)
    with compiling_for(H100):
        kernels = [op for op in optimised_ops(with_gradients(y)) if op.op_name == "row_kernel"]
    forward, *_, backward = (op for op in kernels if len(op.body.ops) > 3)
    assert [x.shape for x in forward.outputs] == [y.shape] * 2
    assert sorted(x.shape for x in backward.outputs) == [(512,), (512,), y.shape]
    assert [x.dtype for x in backward.args if x.shape == y.shape] == [sd.dtype] * 2


def test_a_number_with_axes_is_written_into_the_code(sd):
    assert check([sd.nn.rms_norm(array(sd, 3, 8)) * np.float32([[2.5]])]) == {"row_kernel": 1}


def test_a_label_out_of_range_still_raises(sd):
    labels = sd.placeholder("labels", (2,), "int32")
    loss = sd.loss.softmax_cross_entropy(array(sd, 2, 5), labels)
    with at_any_size(), running_kernels(), pytest.raises(SameDiffError, match="9"):
        assert "one_hot" not in op_names([loss], {"labels": [1, 9]})
        loss.eval({"labels": [1, 9]})


def test_who_keeps_the_plain_lowering(sd):
    small, large = (sd.nn.layer_norm(array(sd, rows, 1024)) for rows in (8, 1024))
    with compiling_for(H100):
        assert op_names([small, large]).count("row_kernel") == 1
        assert (
            "Fused: 1 × norm"
            in sd.build_engine([large + sd.placeholder("x", ())]).inspect().summary
        )
        sd.compiler_options = CompilerOptions(disabled_passes=["row_kernel"])
        assert "row_kernel" not in op_names([large])
    sd.compiler_options = CompilerOptions()
    with compiling_for(MI300):
        assert not compilation([large]).job.choices
