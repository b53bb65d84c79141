"""JAX's and torch's arrays, in and out."""

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from tests.inference.support import doubling, xla_compiles

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def engine():
    return doubling((1, 4, 4), batch_dim="n")


@pytest.fixture
def context(engine):
    return engine.create_execution_context(strict=True)


@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: jax.device_put(np.arange(n, dtype="float32")),
        lambda n: jax.device_put(np.arange(n, dtype="int32")),
        lambda n: torch.arange(n, dtype=torch.float32, requires_grad=True),
        lambda n: torch.arange(n, dtype=torch.bfloat16),
        lambda n: (torch.arange(2 * n) / 2)[::2],
        lambda n: np.arange(n, dtype=">f4"),
    ],
)
def test_any_array_is_a_feed(context, make, size):
    expected = 2 * np.arange(size, dtype="float32")
    assert_array_equal(context.execute({"x": make(size)})["y"], expected, strict=True)
    assert_array_equal(context.enqueue({"x": make(size)}).result()["y"], expected, strict=True)


def test_results_are_the_callers_own(sd):
    x = sd.placeholder("x", (64,), "float64")
    context, data = sd.build_engine(x).create_execution_context(), np.full(64, 1 + 2.0**-40)
    request = context.enqueue({x: data})
    results = [context.execute({x: data}, on_device=where)["x"] for where in (False, True)]
    request.result()["x"][...] = data[...] = 0
    assert all(np.asarray(y).tolist() == [1 + 2.0**-40] * 64 for y in results)
    assert request.result()["x"][0] == 1 + 2.0**-40


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [3, 4])
def test_torch_tensors_are_bindings(context, device, size):
    x, y = torch.arange(8.0, device=device), torch.zeros(8, device=device)
    context.set_binding_dimensions("x", (size,))
    request = context.enqueue_v2([x, y])
    x.zero_()
    request.result()
    assert y.tolist() == [2 * i * (i < size) for i in range(8)]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [3, 4])
def test_cuda_tensors_never_visit_the_host(context, size):
    x, y = torch.arange(float(size), device="cuda"), torch.zeros(size, device="cuda")
    with xla_compiles() as compiles, jax.transfer_guard_device_to_host("disallow_explicit"):
        result = torch.from_dlpack(context.execute({"x": x}, on_device=True)["y"])
        context.execute_v2([x, y])
    assert compiles == []
    assert result.is_cuda and result.tolist() == y.tolist() == (2 * x).tolist()
