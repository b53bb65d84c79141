"""Extremes, ranks, searches and running totals along an axis."""

from collections.abc import Sequence

import numpy as np

from samediff.graph import DType, SDVariable, cast, literal, widened
from samediff.graph.types import FLOAT32, FLOATS, INT32, INT64, as_axis
from samediff.importing.values import fixed_integers, scalar
from samediff.ops import array, linalg, math
from samediff.ops.array.sizes import dims_of
from samediff.ops.checks import checked
from samediff.ops.control.vectorising import vmap
from samediff.tensorflow.operands import fixed_integer
from samediff.tensorflow.registry import TensorFlowNode as Node
from samediff.tensorflow.registry import converter

V = SDVariable


@converter("ArgMax", "ArgMin")
def index_of_extreme(node: Node, x: V, axis: V, *, output_type: DType = INT64) -> V:
    """TensorFlow passes over NaN, which ours would pick."""
    function, worst = (math.argmax, -np.inf) if node.op_type == "ArgMax" else (math.argmin, np.inf)
    x = array.where(math.isnan(x), worst, x) if x.dtype in FLOATS else x
    return cast(function(x, fixed_integer(axis, "the axis")), output_type)


@converter("Cumsum", "Cumprod")
def accumulate(node: Node, x: V, axis: V, *, exclusive: bool = False, reverse: bool = False) -> V:
    function = math.cumsum if node.op_type == "Cumsum" else math.cumprod
    return cast(function(x, fixed_integer(axis, "the axis"), exclusive, reverse), x.dtype)


@converter("CumulativeLogsumexp")
def accumulate_logarithms(
    node: Node, x: V, axis: V, *, exclusive: bool = False, reverse: bool = False
) -> V:
    def add(total: V, row: V) -> tuple[V, V]:
        following = math.logaddexp(total, row)
        return following, total if exclusive else following

    place = fixed_integer(axis, "the axis")
    rows = array.moveaxis(widened(x), place, 0)
    start = array.full(dims_of(rows)[1:], -np.inf, rows.dtype)
    return cast(
        array.moveaxis(node.sd.scan(add, start, rows, reverse=reverse)[1], 0, place), x.dtype
    )


@converter("EuclideanNorm")
def euclidean_norm(node: Node, x: V, axes: V, *, keep_dims: bool = False) -> V:
    found = tuple({as_axis(axis, x.ndim) for axis in fixed_integers(axes, "the axes")})
    wide = x if x.dtype in FLOATS else array.astype(x, "float64")
    return cast(linalg.norm(wide, None, found, keep_dims), x.dtype) if found else abs(x)


@converter("TopKV2")
def top_k(
    node: Node, x: V, k: V, *, sorted: bool = True, index_type: DType = INT32
) -> dict[str, V]:
    values, indices = array.top_k(x, scalar(k))
    if not sorted and values.shape[-1] not in (0, 1):
        node._unordered.update((values, indices))
    return {"values": values, "indices": cast(indices, index_type)}


@converter("TopK")
def fixed_top_k(node: Node, x: V, *, k: int, sorted: bool = True) -> dict[str, V]:
    return top_k(node, x, literal(k), sorted=sorted)


@converter("NthElement")
def nth_element(node: Node, x: V, n: V, *, reverse: bool = False) -> V:
    n = checked(n, n < 0, "n is {}, which is negative")
    return array.take(array.sort(x, descending=reverse), n, -1)


@converter("InTopKV2")
def in_top_k(node: Node, predictions: V, targets: V, k: V) -> V:
    """Ties count as inside. A target out of range does not, nor a row that is not finite."""
    is_target = cast(targets, INT64)[:, None] == array.arange(array.size(predictions, 1))
    own = array.where(is_target, predictions, 0).sum(1, keepdims=True)
    is_valid = math.any(is_target, 1) & math.all(math.isfinite(predictions), 1)
    return is_valid & ((predictions > own).sum(1) < k)


@converter("InTopK")
def in_fixed_top_k(node: Node, predictions: V, targets: V, *, k: int) -> V:
    return in_top_k(node, predictions, targets, literal(k))


@converter("LowerBound", "UpperBound")
def search(node: Node, rows: V, values: V, *, out_type: DType = INT32) -> V:
    side = "left" if node.op_type == "LowerBound" else "right"
    by_row = vmap(node.sd, lambda row, wanted: array.searchsorted(row, wanted, side), 0, 0)
    return cast(by_row(rows, values), out_type)


@converter("Bucketize")
def bucketize(node: Node, x: V, *, boundaries: Sequence[float]) -> V:
    keys = x if x.dtype in FLOATS else cast(x, FLOAT32)
    return cast(array.searchsorted(literal(boundaries, FLOAT32), keys, "right"), INT32)


@converter("InvertPermutation")
def invert_permutation(node: Node, x: V) -> V:
    order = array.argsort(x)
    is_bad = x[order] != array.arange(array.size(x))
    return cast(checked(order, is_bad, "{} is repeated or out of range", x[order]), x.dtype)
