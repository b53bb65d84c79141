"""The GRU of recurrences.py, which PyTorch runs on cuDNN."""

import numpy as np

from benchmarks.workloads import Run
from benchmarks.workloads.recurrences import job_named, operations, with_jax, with_samediff

__all__ = ["operations", "with_jax", "with_samediff", "with_torch"]


def with_torch(small: bool, name: str) -> Run:
    import torch

    from benchmarks.workloads.torch_sides import DEVICE, graphed, tensor, to_numpy, wait

    job = job_named(small, name)
    assert job.xs is not None
    xs, gru = tensor(job.xs), torch.nn.GRU(job.xs.shape[2], job.xs.shape[2]).to(DEVICE)
    with torch.no_grad():
        for parameter, value in zip(gru.parameters(), job.weights, strict=True):
            parameter.copy_(tensor(value.T.copy()))

    def step() -> None:
        gru.zero_grad()
        (gru(xs)[0] ** 2).mean().backward()

    step()
    gradients = [to_numpy(parameter.grad.t()) for parameter in gru.parameters()]
    return Run(graphed(step), wait, np.concatenate(gradients))
