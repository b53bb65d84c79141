"""ResNet-50, written the plain way: channels first, with batch norm apart from the convolutions."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.workloads import Run, integers, normal

Weights = dict[str, np.ndarray]
LEARNING_RATE, MOMENTUM, DECAY = 1e-3, 0.9, 0.9


def operations(small: bool, batch: int, train: bool = False, from_host: bool = False) -> float:
    return 0 if small else 8.2e9 * batch * (3 if train else 1)


def network(x: Any, block: Callable[..., Any], relu: Any, pool: Any, head: Any, small: bool) -> Any:
    """The architecture, from one side's layers. `block` is a convolution with its batch norm."""
    x = pool(relu(block(x, "stem", 64, 7, 2)))
    for stage, count in enumerate((1, 1) if small else (3, 4, 6, 3)):
        for i in range(count):
            name, maps, stride = f"block{stage}{i}", 64 << stage, 2 if stage and not i else 1
            y = relu(block(x, f"{name}_in", maps, 1, 1))
            y = relu(block(y, f"{name}_middle", maps, 3, stride))
            y = block(y, f"{name}_out", 4 * maps, 1, 1)
            x = relu(y + (x if i else block(x, f"{name}_skip", 4 * maps, 1, stride)))
    return head(x)


def make_weights(small: bool) -> Weights:
    weights: Weights = {}

    def block(channels: Any, name: str, maps: int, window: int, stride: int) -> Any:
        seed, shape = len(weights), (maps, channels, window, window)
        weights[f"{name}/kernel"] = normal(*shape, scale=np.prod(shape[1:]) ** -0.5, seed=seed)
        for i, (part, center) in enumerate(
            {"scale": 1, "offset": 0, "mean": 0, "variance": 1}.items()
        ):
            weights[f"{name}_bn/{part}"] = center + normal(maps, scale=0.1, seed=seed + i)
        return _Channels(maps)

    features = network(_Channels(3), block, lambda x: x, lambda x: x, int, small)
    return weights | {
        "head/kernel": normal(features, 1000, scale=features**-0.5),
        "head/bias": normal(1000),
    }


class _Channels(int):
    """Stands for a value while the weights are made."""

    def __add__(self, other: int) -> "_Channels":
        return self


def make_images(small: bool, batch: int) -> np.ndarray:
    return normal(min(batch, 4), 3, 64, 64) if small else normal(batch, 3, 224, 224)


def graph(small: bool) -> Any:
    """A SameDiff from "x" to "logits"."""
    from samediff import SameDiff

    sd = SameDiff()

    def block(x: Any, name: str, maps: int, window: int, stride: int) -> Any:
        x = sd.layers.conv(
            x, maps, window, stride=stride, padding=window // 2, bias=False, init="zeros", name=name
        )
        return sd.layers.batch_norm(x, decay=DECAY, name=f"{name}_bn")

    def head(x: Any) -> Any:
        return sd.layers.dense(x.mean((2, 3)), 1000, name="head").rename("logits")

    x = sd.placeholder("x", ("batch", *make_images(small, 1).shape[1:]))
    network(x, block, sd.nn.relu, lambda x: sd.cnn.max_pool(x, 3, 2, padding=1), head, small)
    for name, value in make_weights(small).items():
        sd[name].value = value
    return sd


def with_samediff(
    small: bool, batch: int, train: bool = False, from_host: bool = False, scheme: str = ""
) -> Run:
    import optax

    from benchmarks.workloads.jax_sides import served, stepped
    from samediff import TrainingConfig

    sd, x = graph(small), make_images(small, batch)
    if scheme:
        sd.quantize(scheme, {"x": x[:8]}, "logits")
    if not train:
        engine = sd.build_engine(
            ["logits"], [{"x": (x.shape,) * 3}], "float32" if small else "float16"
        )
        return served(engine, {"x": x}, from_host)
    sd.set_loss_variables(
        sd.loss.softmax_cross_entropy(sd["logits"], sd.placeholder("y", ("batch",), "int32"))
    )
    optimizer = optax.sgd(LEARNING_RATE, MOMENTUM)
    sd.set_training_config(
        TrainingConfig(optimizer=optimizer, precision="float32" if small else "bfloat16")
    )
    return stepped(sd, {"x": x, "y": integers(1000, len(x))})


def with_jax(small: bool, batch: int, train: bool = False, from_host: bool = False) -> Run:
    import jax
    import optax

    from benchmarks.workloads.jax_sides import jitted, jitted_step, repeated

    dtype = "float32" if small else "bfloat16" if train else "float16"

    def forward(weights: Any, x: Any) -> Any:
        updated = {}

        def block(x: Any, name: str, maps: int, window: int, stride: int) -> Any:
            kernel = weights[f"{name}/kernel"].astype(dtype)
            x = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, [(window // 2,) * 2] * 2)
            scale, offset, mean, variance = (
                weights[f"{name}_bn/{part}"] for part in ("scale", "offset", "mean", "variance")
            )
            if train:
                x = x.astype("float32")
                old_mean, old_variance, mean = mean, variance, x.mean((0, 2, 3))
                variance = (x * x).mean((0, 2, 3)) - mean**2
                updated[f"{name}_bn/mean"] = DECAY * old_mean + (1 - DECAY) * mean
                updated[f"{name}_bn/variance"] = DECAY * old_variance + (1 - DECAY) * variance
            factor = scale * jax.lax.rsqrt(variance + 1e-5)
            return (
                (x - mean[:, None, None]) * factor[:, None, None] + offset[:, None, None]
            ).astype(dtype)

        def pool(x: Any) -> Any:
            padding = [(0, 0), (0, 0), (1, 1), (1, 1)]
            return jax.lax.reduce_window(
                x, -np.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding
            )

        def head(x: Any) -> Any:
            return x.mean((2, 3)) @ weights["head/kernel"].astype(dtype) + weights["head/bias"]

        return network(x.astype(dtype), block, jax.nn.relu, pool, head, small).astype(
            "float32"
        ), updated

    def loss(weights: Any, statistics: Any, x: Any, y: Any) -> Any:
        logits, updated = forward(weights | statistics, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), updated

    weights, x = make_weights(small), make_images(small, batch)
    if not train:
        return jitted(
            lambda w, x: forward(w, x)[0],
            {k: v.astype(dtype) for k, v in weights.items()},
            x,
            from_host,
        )
    statistics = {
        name: weights.pop(name) for name in list(weights) if name.endswith(("mean", "variance"))
    }
    step = jitted_step(loss, optax.sgd(LEARNING_RATE, MOMENTUM), weights, statistics)
    return repeated(step, x, integers(1000, len(x)))


def with_torch(small: bool, batch: int, train: bool = False, from_host: bool = False) -> Run:
    import torch
    from torch.nn import functional

    from benchmarks.workloads.torch_sides import Model, autocast, compiled, served, tensor, trained

    def forward(weights: Any, x: Any) -> Any:
        def block(x: Any, name: str, maps: int, window: int, stride: int) -> Any:
            x = functional.conv2d(x, weights[f"{name}/kernel"], None, stride, window // 2)
            parts = (
                weights[f"{name}_bn/{part}"] for part in ("mean", "variance", "scale", "offset")
            )
            return functional.batch_norm(x, *parts, train, 1 - DECAY)

        def head(x: Any) -> Any:
            return torch.addmm(weights["head/bias"], x.mean((2, 3)), weights["head/kernel"])

        pool = functools.partial(functional.max_pool2d, kernel_size=3, stride=2, padding=1)
        return network(x, block, torch.relu, pool, head, small)

    model, x = Model(forward, make_weights(small)), make_images(small, batch)
    if not train:
        return served(model, x, from_host=from_host)
    fast, images, labels = compiled(model), tensor(x), tensor(integers(1000, len(x)), torch.int64)

    def loss() -> Any:
        with autocast():
            return functional.cross_entropy(fast(images), labels)

    trainable = [p for p in model.parameters() if p.requires_grad]
    return trained(loss, torch.optim.SGD(trainable, LEARNING_RATE, MOMENTUM, fused=True))
