"""One Adam step of a 784-1024-1024-10 network at batch 256, in float32."""

import itertools
from typing import Any

import numpy as np

from benchmarks.workloads import Run, integers, normal

BATCH, WIDTHS = 256, (784, 1024, 1024, 10)


def operations(small: bool) -> float:
    return 6 * BATCH * sum(a * b for a, b in itertools.pairwise(WIDTHS))


def _setup(small: bool) -> tuple[list[np.ndarray], np.ndarray, np.ndarray, int]:
    steps = 8 if small else 512
    kernels = [normal(a, b, scale=a**-0.5) for a, b in itertools.pairwise(WIDTHS)]
    return kernels, normal(steps * BATCH, WIDTHS[0]), integers(10, steps * BATCH), steps


def with_samediff(small: bool) -> Run:
    import jax
    import optax

    from samediff import SameDiff, TrainingConfig

    kernels, x, y, steps = _setup(small)
    sd = SameDiff()
    h = sd.placeholder("x", ("batch", WIDTHS[0]))
    for kernel in kernels:
        h = sd.layers.dense(
            h, kernel.shape[1], init=kernel, activation=None if kernel is kernels[-1] else "relu"
        )
    sd.set_loss_variables(
        sd.loss.softmax_cross_entropy(h, sd.placeholder("y", ("batch",), "int32"))
    )
    sd.set_training_config(TrainingConfig(optimizer=optax.adam(1e-3)))
    data = jax.device_put({"x": x, "y": y})

    def epoch() -> Any:
        return sd.fit(data, batch_size=BATCH, shuffle=False).loss

    return Run(epoch, lambda _: None, epoch(), steps)


def with_jax(small: bool) -> Run:
    import jax
    import optax

    from benchmarks.workloads.jax_sides import jitted_step

    def loss(weights: Any, statistics: Any, x: Any, y: Any) -> Any:
        for kernel, bias in weights[:-1]:
            x = jax.nn.relu(x @ kernel + bias)
        logits = x @ weights[-1][0] + weights[-1][1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), statistics

    kernels, x, y, steps = _setup(small)
    train = jitted_step(loss, optax.adam(1e-3), [(k, np.zeros_like(k[0])) for k in kernels])
    batches = jax.device_put(list(zip(np.split(x, steps), np.split(y, steps), strict=True)))

    def epoch() -> Any:
        return [train(*batch) for batch in batches]

    return Run(epoch, lambda losses: float(losses[-1]), [np.mean(jax.device_get(epoch()))], steps)


def with_torch(small: bool) -> Run:
    import torch

    from benchmarks.workloads.torch_sides import ON_GPU, graphed, tensor, wait

    kernels, x, y, _ = _setup(small)
    weights = [
        tensor(w).requires_grad_() for k in kernels for w in (k.T.copy(), np.zeros_like(k[0]))
    ]
    optimizer = torch.optim.Adam(weights, fused=True, capturable=ON_GPU)
    batches = list(zip(tensor(x).split(BATCH), tensor(y, torch.int64).split(BATCH), strict=True))

    def step(h: Any, labels: Any) -> Any:
        optimizer.zero_grad()
        for i in range(0, len(weights), 2):
            h = torch.nn.functional.linear(h.relu() if i else h, *weights[i : i + 2])
        loss = torch.nn.functional.cross_entropy(h, labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    first_epoch = float(torch.stack([step(*batch) for batch in batches]).mean())
    # The replay reads one batch again and again, which spares it a copy.
    return Run(graphed(lambda: step(*batches[0])), wait, [first_epoch])
