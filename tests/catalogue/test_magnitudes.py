"""Every op in float32 at large and small magnitudes, against float64 on the same inputs."""

import itertools

import numpy as np
import pytest
from hypothesis import given

from samediff import SameDiff, SameDiffError
from samediff.graph.types import FLOATS
from samediff.testing.arguments import OpArguments
from samediff.testing.derivatives import repeatable
from tests.catalogue.kit import all_cases, few_examples, is_random, sampled

# The squares of the outer two leave float32's range.
SCALES = (2.0**70, 2.0**20, 2.0**-20, 2.0**-80)
LIMITS = {
    # As docs/ops.md states.
    **dict.fromkeys(["nn.group_norm", "nn.instance_norm", "nn.layer_norm", "nn.rms_norm"], 2.0**55),
    "cnn.local_response_norm": 2.0**30,
    # These take shares of 1.
    "image.hsv_to_rgb": 1,
    "loss.log_loss": 1,
    # The case's own function squares its input.
    **dict.fromkeys(["gradient.checkpoint", "gradient.clipped_sum"], 2.0**55),
}
# These say so, in float64 too, when an input is too large for them.
REFUSALS = {"linalg.expm": "too large for expm", "math.quantile": "q must be from 0 to 1"}
EPSILON, LARGEST, SMALLEST = 2.0**-23, 2.0**120, 2.0**-120


def build(case, arguments, values, dtype):
    """A function from feeds to the outputs and their gradients."""
    sd = SameDiff(dtype=dtype)
    inputs = [
        sd.placeholder(name, x.shape, dtype if x.dtype in FLOATS else x.dtype)
        for name, x in values.items()
    ]
    outputs = [+y for y in arguments.apply(case.function, inputs, sd) if y.dtype in FLOATS]
    varied = [x for x in inputs if x.dtype in FLOATS]
    if not outputs or not varied or is_random(outputs):
        return None
    if case.options.get("order", 2):
        weights = [
            np.random.default_rng(0).uniform(0.5, 1, y.shape).astype("float32") for y in outputs
        ]
        outputs += sd.gradient.vjp(outputs, varied, [w.astype(dtype) for w in weights])
    return lambda feeds: [y.astype(float) for y in repeatable(sd).output(feeds, outputs).values()]


def check_at(narrow, wide, feeds, has_gradients):
    exact, rng = wide(feeds), np.random.default_rng(0)
    sizes = np.abs(exact[0][exact[0] != 0])
    if not ((sizes < LARGEST) & (sizes > SMALLEST)).all():
        return  # float32 cannot hold the result itself
    allowed = [
        64 * EPSILON * np.abs(y[np.isfinite(y)]).max(initial=SMALLEST / EPSILON) for y in exact
    ]
    # A gradient may be off by what would move the results by less than their rounding.
    inputs = [x for x in feeds.values() if x.dtype in FLOATS]
    for i, x in enumerate(inputs if has_gradients else (), -len(inputs)):
        allowed[i] = max(allowed[i], allowed[0] / np.abs(x).max(initial=SMALLEST))
    for _ in range(8):  # what rounding the inputs does to the results
        jittered = {
            k: x * (1 + 2 * EPSILON * rng.uniform(-1, 1, x.shape)) if x.dtype in FLOATS else x
            for k, x in feeds.items()
        }
        allowed = [
            np.maximum(a, 8 * abs(z - y))
            for a, z, y in zip(allowed, wide(jittered), exact, strict=True)
        ]
    for i, (found, y, bound) in enumerate(zip(narrow(feeds), exact, allowed, strict=True)):
        is_wrong = (abs(y) < LARGEST) & np.isfinite(bound) & ~(abs(found - y) <= bound)
        assert not is_wrong.any(), f"Result {i} is {found[is_wrong][0]}, not {y[is_wrong][0]}."


@pytest.mark.parametrize("name", sampled(8))
def test_values_and_gradients(name):
    case = all_cases()[name]

    @few_examples
    @given(case.arguments)
    def check(drawn):
        arguments = OpArguments(drawn)
        values = arguments.draw(np.random.default_rng(0))
        narrow, wide = (build(case, arguments, values, dtype) for dtype in ("float32", "float64"))
        failures = []
        rounded = {
            k: x.astype("float32").astype(float) for k, x in values.items() if x.dtype in FLOATS
        }
        for key, scale in itertools.product(rounded if narrow else (), SCALES):
            scale = min(scale, LIMITS.get(name, scale))
            feeds = values | rounded | {key: rounded[key] * scale}
            try:
                with np.errstate(all="ignore"):
                    check_at(narrow, wide, feeds, case.options.get("order", 2))
            except (AssertionError, SameDiffError) as error:
                if scale > 1 and name in REFUSALS and REFUSALS[name] in str(error):
                    continue
                failures.append(f"{key} at 2^{np.log2(scale):.0f}: {str(error).splitlines()[0]}")
        assert not failures, " | ".join(failures)

    check()


@pytest.mark.parametrize("first, second", [(1e25, 1e25), (1e-25, 1e-25), (1e25, 1e-25)])
def test_the_log_determinant_of_a_two_by_two_beyond_the_range_of_its_determinant(sd, first, second):
    matrix = np.array([[1, 2], [3, 4]]) * [first, second]
    found = [y.eval() for y in sd.linalg.slogdet(sd.var("x", matrix.astype("float32")))]
    np.testing.assert_allclose(found, np.linalg.slogdet(matrix), atol=1e-4)
