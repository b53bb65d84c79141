"""BERT-base's encoder on 128 tokens, with attention spelled out in small ops."""

from typing import Any

import numpy as np

from benchmarks.workloads import Run, normal

WIDTH, HEADS, TOKENS = 768, 12, 128
LINEAR = {
    "query": (1, 1),
    "key": (1, 1),
    "value": (1, 1),
    "out": (1, 1),
    "up": (1, 4),
    "down": (4, 1),
}
LEARNING_RATE, WEIGHT_DECAY = 1e-5, 0.01


def _layers(small: bool) -> list[str]:
    return [f"layer{i}" for i in range(1 if small else 12)]


def operations(small: bool, batch: int, train: bool = False) -> float:
    per_token = 24 * WIDTH**2 + 4 * TOKENS * WIDTH
    return 0 if small else len(_layers(small)) * batch * TOKENS * per_token * (3 if train else 1)


def _setup(small: bool, batch: int) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    weights: dict[str, np.ndarray] = {}
    for layer in _layers(small):
        for name, (a, b) in LINEAR.items():
            weights[f"{layer}/{name}/kernel"] = normal(
                a * WIDTH, b * WIDTH, scale=0.02, seed=len(weights)
            )
            weights[f"{layer}/{name}/bias"] = normal(b * WIDTH, scale=0.02, seed=len(weights))
        for name in ("norm1", "norm2"):
            weights[f"{layer}/{name}/scale"] = 1 + normal(WIDTH, scale=0.1, seed=len(weights))
            weights[f"{layer}/{name}/offset"] = normal(WIDTH, scale=0.1, seed=len(weights))
    shape = min(batch, 4) if small else batch, TOKENS, WIDTH
    return weights, normal(*shape), normal(*shape, seed=1)


def with_samediff(
    small: bool, batch: int, train: bool = False, ema: float | None = None, scheme: str = ""
) -> Run:
    import optax

    from benchmarks.workloads.jax_sides import served, stepped
    from samediff import SameDiff, TrainingConfig

    weights, data, target = _setup(small, batch)
    sd = SameDiff()
    w = {name: sd.var(name, value) for name, value in weights.items()}

    def linear(x: Any, name: str) -> Any:
        return x @ w[f"{name}/kernel"] + w[f"{name}/bias"]

    x = sd.placeholder("x", ("batch", TOKENS, WIDTH))
    for layer in _layers(small):
        q, k, v = (
            linear(x, f"{layer}/{name}")
            .reshape(-1, TOKENS, HEADS, WIDTH // HEADS)
            .transpose(0, 2, 1, 3)
            for name in ("query", "key", "value")
        )
        attended = sd.nn.softmax(q @ k.transpose(0, 1, 3, 2) / (WIDTH // HEADS) ** 0.5) @ v
        x = x + linear(attended.transpose(0, 2, 1, 3).reshape(-1, TOKENS, WIDTH), f"{layer}/out")
        x = sd.nn.layer_norm(x, w[f"{layer}/norm1/scale"], w[f"{layer}/norm1/offset"])
        x = x + linear(sd.nn.gelu_erf(linear(x, f"{layer}/up")), f"{layer}/down")
        x = sd.nn.layer_norm(x, w[f"{layer}/norm2/scale"], w[f"{layer}/norm2/offset"])
    if scheme:
        sd.quantize(scheme, {"x": data[:8]}, x.rename("y"))
        x = sd["y"]
    if not train:
        return served(
            sd.build_engine([x], [{"x": (data.shape,) * 3}], "float32" if small else "float16"),
            {"x": data},
        )
    sd.set_loss_variables(sd.loss.mean_squared_error(x, sd.placeholder("y", x.shape)))
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    sd.set_training_config(
        TrainingConfig(optimizer=optimizer, precision="float32" if small else "bfloat16", ema=ema)
    )
    return stepped(sd, {"x": data, "y": target})


def with_jax(small: bool, batch: int, train: bool = False) -> Run:
    import jax
    import optax

    from benchmarks.workloads.jax_sides import jitted, jitted_step, repeated

    dtype = "float32" if small else "bfloat16" if train else "float16"

    def forward(w: Any, x: Any) -> Any:
        def linear(x: Any, name: str) -> Any:
            return x @ w[f"{name}/kernel"].astype(dtype) + w[f"{name}/bias"].astype(dtype)

        def norm(x: Any, name: str) -> Any:
            standard = jax.nn.standardize(x.astype("float32"), epsilon=1e-5)
            return (standard * w[f"{name}/scale"] + w[f"{name}/offset"]).astype(dtype)

        x = x.astype(dtype)
        for layer in _layers(small):
            q, k, v = (
                linear(x, f"{layer}/{name}").reshape(-1, TOKENS, HEADS, WIDTH // HEADS)
                for name in ("query", "key", "value")
            )
            x = x + linear(jax.nn.dot_product_attention(q, k, v).reshape(x.shape), f"{layer}/out")
            x = norm(x, f"{layer}/norm1")
            x = x + linear(
                jax.nn.gelu(linear(x, f"{layer}/up"), approximate=False), f"{layer}/down"
            )
            x = norm(x, f"{layer}/norm2")
        return x.astype("float32")

    def loss(w: Any, statistics: Any, x: Any, y: Any) -> Any:
        return ((forward(w, x) - y) ** 2).mean(), statistics

    weights, data, target = _setup(small, batch)
    if not train:
        return jitted(forward, {name: value.astype(dtype) for name, value in weights.items()}, data)
    return repeated(
        jitted_step(loss, optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY), weights),
        data,
        target,
    )


def with_torch(small: bool, batch: int, train: bool = False) -> Run:
    import torch
    from torch.nn import functional

    from benchmarks.workloads.torch_sides import (
        ON_GPU,
        Model,
        autocast,
        compiled,
        served,
        tensor,
        trained,
    )

    def forward(w: Any, x: Any) -> Any:
        def linear(x: Any, name: str) -> Any:
            return functional.linear(x, w[f"{name}/kernel"], w[f"{name}/bias"])

        def norm(x: Any, name: str) -> Any:
            return functional.layer_norm(x, (WIDTH,), w[f"{name}/scale"], w[f"{name}/offset"])

        for layer in _layers(small):
            q, k, v = (
                part.unflatten(-1, (HEADS, -1)).transpose(1, 2)
                for part in linear(x, f"{layer}/qkv").chunk(3, -1)
            )
            attended = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
            x = norm(x + linear(attended, f"{layer}/out"), f"{layer}/norm1")
            x = norm(
                x + linear(functional.gelu(linear(x, f"{layer}/up")), f"{layer}/down"),
                f"{layer}/norm2",
            )
        return x

    weights, data, target = _setup(small, batch)
    for layer in _layers(small):  # the three projections merged by hand
        for part in ("kernel", "bias"):
            parts = [weights.pop(f"{layer}/{name}/{part}") for name in ("query", "key", "value")]
            weights[f"{layer}/qkv/{part}"] = np.concatenate(parts, -1)
    model = Model(forward, {name: value.T.copy() for name, value in weights.items()})
    if not train:
        return served(model, data)
    fast, x, y = compiled(model), tensor(data), tensor(target)

    def loss() -> Any:
        with autocast():
            return functional.mse_loss(fast(x), y)

    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True, capturable=ON_GPU
    )
    return trained(loss, optimizer)
