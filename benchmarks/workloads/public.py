"""Models that others wrote: exported by torch and imported here, against PyTorch itself."""

import dataclasses
import tempfile
import time
import warnings

from benchmarks.workloads import Run

LEARNING_RATE, WEIGHT_DECAY = 1e-5, 0.01


def operations(small: bool, model: str, batch: int, train: bool = False) -> float:
    return 0  # not counted


def with_samediff(
    small: bool, model: str, batch: int, train: bool = False, scheme: str = ""
) -> Run:
    started = time.perf_counter()
    import optax
    import torch

    from benchmarks.workloads.architectures import build
    from benchmarks.workloads.jax_sides import served, stepped
    from samediff import SameDiff, TrainingConfig

    module, inputs = build(model, batch, small)
    feeds = {f"x{i}": x.numpy() for i, x in enumerate(inputs)}
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/{model}.onnx"
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module, inputs, path, input_names=list(feeds), output_names=["y"], verbose=False
            )
        setup_s = time.perf_counter() - started
        sd = SameDiff.from_onnx(path)
    if scheme:
        sd.quantize(scheme, feeds, "y")
    if train:
        sd.set_loss_variables(((sd["y"] - 1) ** 2).mean())
        optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
        sd.set_training_config(
            TrainingConfig(optimizer, precision="float32" if small else "bfloat16")
        )
        run = stepped(sd, feeds)
    else:
        run = served(sd.build_engine(["y"], precision="float32" if small else "float16"), feeds)
    return dataclasses.replace(run, setup_s=setup_s)


def with_torch(small: bool, model: str, batch: int, train: bool = False) -> Run:
    started = time.perf_counter()
    import torch

    from benchmarks.workloads.architectures import build
    from benchmarks.workloads.torch_sides import (
        DEVICE,
        ON_GPU,
        autocast,
        compiled,
        served,
        tensor,
        trained,
    )

    module, inputs = build(model, batch, small)
    module = module.to(DEVICE, memory_format=torch.channels_last)
    arrays, setup_s = [x.numpy() for x in inputs], time.perf_counter() - started
    if not train:
        return dataclasses.replace(served(module, *arrays), setup_s=setup_s)
    fast = compiled(lambda *xs: ((module(*xs).float() - 1) ** 2).mean())
    feeds = list(map(tensor, arrays))

    def loss() -> torch.Tensor:
        with autocast():
            return fast(*feeds)

    optimizer = torch.optim.AdamW(
        module.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True, capturable=ON_GPU
    )
    return dataclasses.replace(trained(loss, optimizer), setup_s=setup_s)
