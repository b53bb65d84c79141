"""Constants, ranges, masks and random draws."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.errors import SameDiffError
from samediff.graph import SDVariable, cast, literal
from samediff.graph.types import FLOAT32, INT64, HostArray, as_axis, at_least_float32
from samediff.importing.values import scalar
from samediff.onnx.registry import Node, converter
from samediff.onnx.tensors import dtype_of
from samediff.ops import array, math, random

V = SDVariable


@converter("Constant")
def constant(
    node: Node,
    *,
    value: HostArray | None = None,
    sparse_value: HostArray | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> V:
    forms: list[tuple[Any, Any]] = [
        (value, None), (sparse_value, None), (value_float, FLOAT32), (value_floats, FLOAT32),
        (value_int, INT64), (value_ints, INT64),
    ]  # fmt: skip
    given = [literal(data, dtype) for data, dtype in forms if data is not None]
    if len(given) != 1:
        raise SameDiffError(f"it must have one value, but has {len(given)}")
    return given[0]


@converter("ConstantOfShape")
def constant_of_shape(node: Node, shape: V, *, value: HostArray | None = None) -> V:
    return array.broadcast_to(literal(np.float32(0) if value is None else value.reshape(())), shape)


@converter("Range")
def arange(node: Node, start: V, limit: V, delta: V, *, stash_type: int = 1) -> V:
    is_half = at_least_float32(start.dtype) != start.dtype
    dtype = dtype_of(stash_type) if is_half else start.dtype
    first, end, step = (cast(scalar(x), dtype) for x in (start, limit, delta))
    return cast(array.arange(first, end, step), start.dtype)


@converter("EyeLike")
def eye_like(node: Node, x: V, *, dtype: int = 0, k: int = 0) -> V:
    return array.eye(array.size(x, 0), array.size(x, 1), k, dtype_of(dtype) if dtype else x.dtype)


@converter("Trilu")
def triangle(node: Node, x: V, k: V | None = None, *, upper: int = 1) -> V:
    return (array.triu if upper else array.tril)(x, 0 if k is None else k)


@converter("OneHot")
def one_hot(node: Node, indices: V, depth: V, values: V, *, axis: int = -1) -> V:
    # Unlike ours, it gives no "on" value for an index out of range.
    indices, depth = cast(indices, INT64), cast(scalar(depth), INT64)
    if node.opset >= 11:
        indices = array.where(indices < 0, indices + depth, indices)
    is_on = indices[..., None] == array.arange(depth)
    return array.where(array.moveaxis(is_on, -1, as_axis(axis, is_on.ndim)), values[1], values[0])


# The graph's seed decides all draws; ONNX does not say what numbers a node's `seed` gives.
@converter("RandomNormal", "RandomNormalLike")
def normal(
    node: Node, like: V | None = None, *, shape: Sequence[int] = (), dtype: int = 0,
    mean: float = 0.0, scale: float = 1.0, seed: float = 0.0,
) -> V:  # fmt: skip
    sizes, default = (shape, FLOAT32) if like is None else (array.shape(like), like.dtype)
    return random.normal(mean, scale, sizes, dtype_of(dtype) if dtype else default)


@converter("RandomUniform", "RandomUniformLike")
def uniform(
    node: Node, like: V | None = None, *, shape: Sequence[int] = (), dtype: int = 0,
    low: float = 0.0, high: float = 1.0, seed: float = 0.0,
) -> V:  # fmt: skip
    sizes, default = (shape, FLOAT32) if like is None else (array.shape(like), like.dtype)
    return random.uniform(low, high, sizes, dtype_of(dtype) if dtype else default)


@converter("Bernoulli")
def bernoulli(node: Node, p: V, *, dtype: int = 0, seed: float = 0.0) -> V:
    return random.bernoulli(p, None, dtype_of(dtype) if dtype else p.dtype)


@converter("Multinomial")
def multinomial(
    node: Node, logits: V, *, dtype: int = 6, sample_size: int = 1, seed: float = 0.0
) -> V:
    shape = [array.size(logits, 0), literal(sample_size), array.size(logits, 1)]
    gumbel = -math.log(-math.log(random.uniform(size=shape, dtype=FLOAT32)))
    return cast(math.argmax(logits[:, None] + gumbel, -1), dtype_of(dtype))
