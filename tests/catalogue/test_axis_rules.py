"""Each case along each axis: padding changes nothing, and nor does sharing a batch if allowed."""

import contextlib
import re

import numpy as np
import pytest
from hypothesis import given

from samediff import SameDiff, SameDiffError
from samediff.graph import DynamicCustomOp
from samediff.graph.body import BodyOp
from samediff.graph.registry import is_built_in, registered_ops
from samediff.graph.rules import axis_rule
from samediff.graph.types import FLOATS
from samediff.inference.independence import output_batch_axes
from samediff.inference.plan import Plan, Settings
from samediff.inference.rows import MixesRows
from samediff.testing.arguments import OpArguments
from tests.catalogue.kit import all_cases, few_examples, is_random, sampled
from tests.padding import poisoned

FEW, PADDED = 3, 7
# The nodes with an axis that cannot be padded, such as that of a matrix to invert.
REFUSED = (
    "The (argmax_pool|cholesky|ctc|det|eigh?|inv|lu|pinv|qr|slogdet|solve|svd|svdvals|sd_expm"
    "|sd_fourier|sd_print) node .* cannot run on padding"
    "|its window, or the channels of its groups|grouped heads"
)


def test_every_op_has_a_rule():
    ruleless = {
        name
        for name, op_class in registered_ops().items()
        if is_built_in(op_class)
        and not issubclass(op_class, BodyOp)
        and axis_rule.dispatch(op_class) is axis_rule.dispatch(DynamicCustomOp)
    }
    # The walk follows a reshape by its strides, and the others have no axis to follow.
    assert ruleless == {"absent", "is_training", "literal", "reshape", "shape_of"}


def batch_choices(arguments):
    """For each input, the axis that is to be the batch: one by itself, or all of one size."""
    shapes = {
        name: tuple(a.shape) for name, a in zip(arguments.names, arguments.arrays, strict=True)
    }
    choices = [{name: axis} for name, shape in shapes.items() for axis in range(len(shape))]
    for dim in {dim for shape in shapes.values() for dim in shape}:
        for way in (1, -1):
            choices.append(
                {
                    k: range(len(s))[::way][s[::way].index(dim)]
                    for k, s in shapes.items()
                    if dim in s
                }
            )
    return [dict(each) for each in dict.fromkeys(tuple(each.items()) for each in choices)]


def with_gradients(case, arguments, shapes, values):
    sd = SameDiff(dtype="float64")
    inputs = [sd.placeholder(name, shapes[name], x.dtype) for name, x in values.items()]
    outputs = [+y for y in arguments.apply(case.function, inputs, sd)]
    floats = [sd.math.sin(y) for y in outputs if y.dtype in FLOATS]
    varied = [x for x in inputs if x.dtype in FLOATS and "batch" in x.shape]
    has_gradients = floats and varied and case.options.get("order", 2)
    return [outputs, sd.grad(floats, varied)] if has_gradients else [outputs]


def check_axes(case, arguments, axes):
    rng = np.random.default_rng(0)
    drawn = [arguments.draw(rng) for _ in range(PADDED)]
    values = drawn[0]

    def feeds(size, start=0):
        return values | {
            k: np.stack([np.take(each[k], 0, axis) for each in drawn[start : start + size]], axis)
            for k, axis in axes.items()
        }

    def shapes(size):
        return {
            k: tuple(size if a == axes.get(k) else n for a, n in enumerate(x.shape))
            for k, x in values.items()
        }

    try:
        groups = with_gradients(case, arguments, shapes("batch"), values)
    except SameDiffError:  # the op must know that dim
        return
    for outputs in groups:
        check_merging(outputs, axes, shapes, feeds)
        check_padding(outputs, axes, shapes, feeds)


def check_merging(outputs, axes, shapes, feeds):
    plan = Plan.of(outputs, Settings([y.name for y in outputs]))
    with contextlib.suppress(MixesRows):
        found = output_batch_axes(plan, axes, shapes, PADDED)
        if is_random(outputs):
            return
        sd, middle = outputs[0].sd, range(2, 2 + FEW)
        alone, together = (sd.output(f, outputs).values() for f in (feeds(FEW, 2), feeds(PADDED)))
        for exact, result, axis in zip(alone, together, found, strict=True):
            if axis is not None:
                rows = np.split(result, PADDED, axis)
                result = np.concatenate([rows[i] for i in middle], axis)
            np.testing.assert_allclose(result, exact, 1e-9, 1e-9, err_msg=f"{axes}", strict=True)


def check_padding(outputs, axes, shapes, feeds):
    sd, expected = outputs[0].sd, {}
    for size in (1, FEW, PADDED - 1):
        with contextlib.suppress(SameDiffError):
            expected[size] = sd.output(feeds(size), outputs)
    inputs = sd._runner.signatures.values()[-1]
    if not expected or inputs.static or axes.keys().isdisjoint(x.name for x in inputs.placeholders):
        return
    profile = {k: (shapes(1)[k], shapes(max(expected))[k], shapes(PADDED)[k]) for k in axes}
    try:
        engine = sd.build_engine(outputs, [profile], padded_dims={"batch": []})
    except SameDiffError as error:
        assert re.search(REFUSED, str(error)), f"{axes}: {error}"
        return
    context = engine.create_execution_context(strict=not inputs.has_data_sizes)
    for size in (1, FEW, PADDED - 1):
        if size not in expected:
            with poisoned(), pytest.raises(SameDiffError):
                context.execute(feeds(size))
            continue
        with poisoned():
            results = context.execute(feeds(size))
        for result, exact in zip(results.values(), expected[size].values(), strict=True):
            assert result.shape == exact.shape
            if not is_random(outputs):
                where = f"{axes} at {size}"
                np.testing.assert_allclose(result, exact, 1e-9, 1e-9, err_msg=where, strict=True)


@pytest.mark.parametrize("name", sampled(24))
def test_what_is_accepted_agrees(name):
    @few_examples
    @given(all_cases()[name].arguments)
    def check(drawn):
        arguments = OpArguments(drawn)
        if all(0 not in a.shape for a in arguments.arrays):
            for axes in batch_choices(arguments):
                check_axes(all_cases()[name], arguments, axes)

    check()
