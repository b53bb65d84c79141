"""A training step of GPT-2 small as a language model, whose loss is over 50,304 words."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.workloads import Run, integers, normal

LEARNING_RATE, WEIGHT_DECAY, HEAD_SIZE = 1e-4, 0.01, 64


def make(small: bool) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The weights, and tokens of which each but the last predicts the next."""
    layers, width, words, batch, length = (1, 64, 100, 2, 8) if small else (12, 768, 50304, 8, 1024)
    sizes = {"heads": (1, 3), "output": (1, 1), "up": (1, 4), "down": (4, 1)}
    shapes = {
        f"{name}{i}": (a * width, b * width)
        for i in range(layers)
        for name, (a, b) in sizes.items()
    }
    shapes |= {"words": (words, width), "places": (length, width)}
    weights = {k: normal(*v, scale=0.02, seed=i) for i, (k, v) in enumerate(shapes.items())}
    weights |= {f"norm{i}": np.ones(width, np.float32) for i in range(2 * layers + 1)}
    return weights, integers(words, batch, length + 1)


def logits(
    w: Any, x: Any, norm: Callable[..., Any], attend: Callable[..., Any], gelu: Callable[..., Any]
) -> Any:
    """From the embedded tokens, in either side's spelling."""
    x, layers = x + w["places"], sum(name.startswith("up") for name in w)
    for i in range(layers):
        x = x + attend(norm(x, w[f"norm{2 * i}"]) @ w[f"heads{i}"]) @ w[f"output{i}"]
        x = x + gelu(norm(x, w[f"norm{2 * i + 1}"]) @ w[f"up{i}"]) @ w[f"down{i}"]
    return norm(x, w[f"norm{2 * layers}"]) @ w["words"].T


def operations(small: bool) -> float:
    return 0  # not counted


def with_samediff(small: bool) -> Run:
    import optax

    from benchmarks.workloads.jax_sides import stepped
    from samediff import SameDiff, TrainingConfig

    (weights, tokens), sd = make(small), SameDiff()
    w = {name: sd.var(name, value) for name, value in weights.items()}
    feeds = {"given": tokens[:, :-1], "following": tokens[:, 1:]}
    given, following = (sd.placeholder(name, x.shape, "int32") for name, x in feeds.items())

    def attend(x: Any) -> Any:
        heads = (part.reshape(*given.shape, -1, HEAD_SIZE) for part in sd.array.split(x, 3, -1))
        return sd.nn.dot_product_attention(*heads, causal=True).reshape(*given.shape, -1)

    embedded = sd.nn.embedding_lookup(w["words"], given)
    scores = logits(w, embedded, sd.nn.layer_norm, attend, sd.nn.gelu_tanh)
    sd.set_loss_variables(sd.loss.softmax_cross_entropy(scores, following))
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    sd.set_training_config(TrainingConfig(optimizer, precision="float32" if small else "bfloat16"))
    return stepped(sd, feeds)


def with_torch(small: bool) -> Run:
    import torch
    from torch.nn import functional

    from benchmarks.workloads.torch_sides import ON_GPU, autocast, compiled, tensor, trained

    weights, tokens = make(small)
    w = {name: tensor(value).requires_grad_() for name, value in weights.items()}
    given, following = (tensor(x).long() for x in (tokens[:, :-1], tokens[:, 1:]))

    def attend(x: torch.Tensor) -> torch.Tensor:
        heads = (part.unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2) for part in x.chunk(3, -1))
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return attended.transpose(1, 2).flatten(2)

    @compiled
    def fast() -> torch.Tensor:
        scores = logits(
            w,
            functional.embedding(given, w["words"]),
            lambda x, scale: functional.layer_norm(x, scale.shape, scale),
            attend,
            lambda x: functional.gelu(x, approximate="tanh"),
        )
        return functional.cross_entropy(scores.flatten(0, 1), following.flatten())

    def loss() -> torch.Tensor:
        with autocast():
            return fast()

    optimizer = torch.optim.AdamW(
        w.values(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True, capturable=ON_GPU
    )
    return trained(loss, optimizer)
