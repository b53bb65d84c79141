"""Functions of x [batch, 3, 4]: those whose rows are their own, and those whose rows are not."""

import jax.numpy as jnp
import numpy as np

from samediff import DynamicCustomOp, wrap_jax
from tests.inference.support import normal


class Centre(DynamicCustomOp):
    op_name = "test_centre"
    axis: int

    def lower(self, x):
        return x - jnp.mean(x, self.axis, keepdims=True)


class FlipIfAnyIsNegative(DynamicCustomOp):
    op_name = "test_flip_if_any_is_negative"

    def lower(self, x):
        return jnp.where((x[1:] < -0.9).sum() > 2, -x, x)


def count(x):
    return x.sd.array.size(x, 0)


def merged_and_split(sd, x):
    rows = sd.nn.softmax(sd.layers.dense(x.reshape(-1, 4), 2))
    return rows.reshape(-1, 3, 2)


def time_major(sd, x):
    rows = sd.layers.layer_norm(x.transpose(1, 0, 2).reshape(-1, 4))
    return rows.reshape(3, -1, 4)


def computed_shape(sd, x):
    batch = sd.array.expand_dims(sd.array.take(sd.array.shape(x), 0), 0)
    return sd.array.reshape(x, sd.array.concatenate([batch, sd.constant([-1])]))


ROW_BY_ROW = {
    "softmax": lambda sd, x: sd.nn.softmax(x) + x.mean(1, keepdims=True),
    "merged and split": merged_and_split,
    "merged output": lambda sd, x: sd.layers.dense(x.reshape(-1, 4), 2),
    "time major": time_major,
    "attention": lambda sd, x: sd.layers.multi_head_attention(x, 2, causal=True),
    "lstm": lambda sd, x: sd.layers.lstm(x.transpose(1, 0, 2), 2)[0],
    "conv": lambda sd, x: sd.layers.batch_norm(sd.layers.conv(x, 2, 2)),
    "user's op": lambda sd, x: Centre.of(x, axis=2),
    "a tangent through a user's op": lambda sd, x: sd.gradient.jvp(Centre.of(x, axis=2), x, x * x),
    "computed shape": computed_shape,
    "zeros like": lambda sd, x: sd.array.zeros_like(x),
    "class token": lambda sd, x: sd.array.concatenate([sd.array.ones([count(x), 1, 4]), x], 1),
    "map": lambda sd, x: sd.scan(lambda _, row: (None, row.sum()), None, x)[1],
    "each row's own index": lambda sd, x: sd.array.take_along_axis(
        x, x.sd.math.argmax(x, 1, True), 1
    ),
    "a flat index": lambda sd, x: x.reshape(-1, 4)[3 * sd.array.arange(count(x)) + 1],
    "a guard that always holds": lambda sd, x: sd.cond(
        count(x) > 0, lambda: x, lambda: x - x.sum()
    ),
    "a gradient": lambda sd, x: sd.grad(sd.layers.conv(x, 2, 2)[:, 1:] ** 2, x),
    "constant with NaN": lambda sd, x: sd.array.where(x > -9, x, sd.constant([np.nan]) * 2),
}

ACROSS_ROWS = {
    "row numbers": (lambda sd, x: x[:, 0, 0] + sd.array.arange(count(x)), "place"),
    "row numbers alone": (lambda sd, x: sd.array.arange(count(x)), "place"),
    "a diagonal": (lambda sd, x: x[(i := sd.array.arange(count(x))), i % 3], "place"),
    "a flat diagonal": (
        lambda sd, x: x.reshape(-1)[12 * (i := sd.array.arange(count(x))) + i % 3],
        "rest",
    ),
    "the first rows of a table": (lambda sd, x: x + sd.constant(normal(9, 3, 4))[: count(x)], ""),
    "the first rows of a weight": (lambda sd, x: x + sd.var("w", normal(9, 3, 4))[: count(x)], ""),
    "a running sum": (lambda sd, x: sd.math.cumsum(x, 0), "the rest"),
    "a user's running sum": (
        lambda sd, x: wrap_jax(lambda a: a.cumsum(0), name="running")(x),
        "the rest",
    ),
    "causal attention": (
        lambda sd, x: sd.nn.dot_product_attention(*[x[None]] * 3, causal=True),
        "the rest",
    ),
    "a causal convolution": (
        lambda sd, x: sd.layers.conv(x.transpose(1, 2, 0), 2, 3, padding=(2, 0)),
        "the rest",
    ),
    "mean": (lambda sd, x: x - x.mean(0), "combines the rows"),
    "softmax": (lambda sd, x: sd.nn.softmax(x, 0), "depends on the rest of the batch"),
    "x @ x.T": (lambda sd, x: x[:, 0] @ x[:, 0].T, "combines the rows"),
    "x.T @ x": (lambda sd, x: x[:, 0].T @ x[:, 0], "combines the rows"),
    "divided by the size": (lambda sd, x: x / count(x), "uses the batch size as a number"),
    "threshold on the size": (lambda sd, x: sd.array.where(count(x) > 6, x, 0), "as a number"),
    "branch on the size": (lambda sd, x: sd.cond(count(x) > 6, lambda: x, lambda: -x), "size"),
    "the size": (lambda sd, x: sd.array.shape(x), "follows from the batch size"),
    "last rows": (lambda sd, x: x[-6:], "combines the rows"),
    "flip": (lambda sd, x: sd.array.flip(x, 0), "depends on the rest"),
    "sort": (lambda sd, x: sd.array.sort(x[:, 0, 0], 0), "depends on the rest"),
    "linspace": (lambda sd, x: x[:, 0, 0] * sd.array.linspace(0, 1, count(x)), "batch"),
    "reshape across rows": (lambda sd, x: x.reshape(3, -1, 4), "moves values between the rows"),
    "time-major output": (lambda sd, x: x.transpose(1, 0, 2).reshape(-1, 4), "an earlier dim"),
    "attention": (
        lambda sd, x: sd.layers.multi_head_attention(x.transpose(1, 0, 2), 2),
        "depends on the rest",
    ),
    "lstm": (
        lambda sd, x: sd.layers.lstm(x.transpose(1, 0, 2), 2, batch_first=True)[0],
        "carries values from one row",
    ),
    "a trip for each row": (
        lambda sd, x: sd.scan(lambda c, _: (2 * c, None), x, None, count(x))[0],
        "carries values from one row",
    ),
    "inside a loop": (
        lambda sd, x: sd.scan(lambda c, _: (c - c.mean(0), None), x, None, 2)[0],
        "combines the rows",
    ),
    "user's op": (lambda sd, x: Centre.of(x, axis=0), "test_centre node .* the rest"),
    "a tangent through a user's op": (
        lambda sd, x: sd.gradient.jvp(Centre.of(x, axis=0), x, x * x),
        "the rest",
    ),
    "user's op, on some data": (lambda sd, x: FlipIfAnyIsNegative.of(x), "the rest"),
    "one size": (lambda sd, x: x * (count(x) == 3), "as a number"),
    "one size, in a loop": (
        lambda sd, x: sd.scan(lambda c, _: (c * (count(c) != 7), None), x, None, 2)[0],
        "as a number",
    ),
    "a size that is odd": (
        lambda sd, x: x[: count(x) - sd.array.astype(count(x) == 7, "int64")],
        "no multiple of the batch size",
    ),
    "a far tap": (
        lambda sd, x: sd.layers.conv(x.transpose(1, 2, 0), 2, 2, dilation=5, padding=(0, 5)),
        "depends on the rest",
    ),
    "a neighbour's index": (lambda sd, x: x[sd.array.arange(count(x)) // 6 * 6 // 7], "the rest"),
    "a gradient's sum": (
        lambda sd, x: sd.grad(sd.layers.conv(x, 2, 2, name="c"), "c/kernel"),
        "rows",
    ),
    "fixed size": (lambda sd, x: x.reshape(8, 12), "does not work for every batch size"),
}
