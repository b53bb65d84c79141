"""Forward and backward through an LSTM: 256 steps, batch 64, width 512, float16."""

from typing import Any

import numpy as np

from benchmarks.workloads import Run, normal

LOSS_SCALE = 2**-6  # keeps the gradients within float16's range


def _sizes(small: bool) -> tuple[int, int, int]:
    return (32, 16, 128) if small else (256, 64, 512)


def operations(small: bool) -> float:
    steps, batch, width = _sizes(small)
    return 5 * 2 * steps * batch * width * 4 * width


def _setup(small: bool) -> tuple[list[np.ndarray], np.ndarray]:
    steps, batch, width = _sizes(small)
    weights = [normal(width, 4 * width, scale=width**-0.5, seed=i) for i in range(2)]
    dtype = np.float32 if small else np.float16
    return [w.astype(dtype) for w in (*weights, normal(4 * width, scale=0.1))], normal(
        steps, batch, width
    ).astype(dtype)


def with_samediff(small: bool) -> Run:
    from benchmarks.workloads.jax_sides import served
    from samediff import SameDiff

    weights, x = _setup(small)
    sd = SameDiff(dtype=x.dtype)
    kernel, recurrent, bias = (sd.var(f"w{i}", w) for i, w in enumerate(weights))

    def step(state: Any, x: Any) -> Any:
        h, c = state
        i, f, g, o = sd.array.split(x @ kernel + h @ recurrent + bias, 4, -1)
        c = sd.nn.sigmoid(f) * c + sd.nn.sigmoid(i) * sd.math.tanh(g)
        h = sd.nn.sigmoid(o) * sd.math.tanh(c)
        return (h, c), h

    zeros = sd.array.zeros(x.shape[1:])
    _, hs = sd.scan(step, (zeros, zeros), sd.placeholder("x", x.shape))
    gradients = sd.grad((hs.astype("float32") ** 2).sum() * LOSS_SCALE, [kernel, recurrent, bias])
    # Refittable, so that the weights stay arguments, as they are in training.
    return served(sd.build_engine(gradients, refittable=True), {"x": x})


def with_jax(small: bool) -> Run:
    import jax
    import jax.numpy as jnp

    from benchmarks.workloads.jax_sides import jitted

    def loss(weights: Any, xs: Any) -> Any:
        def step(state: Any, x: Any) -> Any:
            h, c = state
            i, f, g, o = jnp.split(x @ weights[0] + h @ weights[1] + weights[2], 4, -1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        zeros = jnp.zeros_like(xs[0])
        return (jax.lax.scan(step, (zeros, zeros), xs)[1].astype("float32") ** 2).sum() * LOSS_SCALE

    return jitted(jax.grad(loss), *_setup(small))


def with_torch(small: bool) -> Run:
    import torch

    from benchmarks.workloads.torch_sides import DEVICE, graphed, tensor, to_numpy, wait

    weights, x = _setup(small)
    xs = tensor(x)
    lstm = torch.nn.LSTM(x.shape[2], x.shape[2]).to(DEVICE, xs.dtype)
    with torch.no_grad():
        for parameter, value in zip(lstm.parameters(), [*weights, 0 * weights[2]], strict=True):
            parameter.copy_(tensor(value.T.copy()))

    def step() -> None:
        lstm.zero_grad()
        ((lstm(xs)[0].float() ** 2).sum() * LOSS_SCALE).backward()

    step()
    gradients = [to_numpy(parameter.grad.t()) for parameter in lstm.parameters()]
    return Run(graphed(step), wait, np.concatenate(gradients[:3]))
