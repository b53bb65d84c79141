"""Ops that combine the entries of an axis. Their padding gets a value that changes nothing."""

import math
from collections.abc import Sequence
from typing import Any

from samediff.compiler.padding.labels import aligned, by_labels, labelled
from samediff.compiler.padding.numbers import known_sizes
from samediff.compiler.padding.sizes import CannotPad, equal, most, require, variable_of
from samediff.compiler.padding.values import SINGLE, Axis, Padded
from samediff.compiler.padding.walk import Walk, padding_rule
from samediff.graph import DynamicCustomOp, SDVariable, cast, literal, widened
from samediff.graph.rules import AxisRule, axis_rule, broadcast_labels
from samediff.graph.types import FLOATS, value_range
from samediff.ops import array
from samediff.ops.array.filtering import TruePlaces
from samediff.ops.array.sizes import SumTo
from samediff.ops.array.sorting import Ordering, SearchSorted, TopK
from samediff.ops.image.boxes import NonMaxSuppression
from samediff.ops.linalg.products import Product
from samediff.ops.math import minimum, rsqrt, square
from samediff.ops.math.cumulative import Cumulative
from samediff.ops.math.reductions import ArgExtreme, Extreme, Max, Mean, Prod, Sum
from samediff.ops.nn.attention import Attention, keeping
from samediff.ops.nn.normalization import Normalize
from samediff.ops.nn.softmaxes import LogSoftmax, Softmax


def _ignoring(
    neutral: Any, op: DynamicCustomOp, inputs: Sequence[Padded], keeps_axis: bool = False
) -> list[Padded]:
    rule = axis_rule(op)
    assert rule is not None
    return by_labels(op, inputs, rule, neutral, keeps_axis)


@padding_rule.register
def _sum(op: Sum | Product | Prod, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    return _ignoring(int(isinstance(op, Prod)), op, inputs)


@padding_rule.register
def _softmax(op: Softmax | LogSoftmax, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    return _ignoring(-math.inf, op, inputs, keeps_axis=True)


@padding_rule.register
def _cumulative(op: Cumulative, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    return _ignoring(op.neutral, op, inputs, keeps_axis=True)


@padding_rule.register
def _extreme(op: Extreme, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    (x,), is_position = inputs, isinstance(op, ArgExtreme)
    for a in op.axes if op.needs_an_element else ():
        require(x.sizes[a] > 0, "gets an empty axis, which has no extreme")
    is_largest = isinstance(op, Max) or op.attributes.get("largest")
    neutral = value_range(x.array.dtype)[not is_largest]
    return _ignoring(neutral, op, [x.compact(op.axes) if is_position else x])


def _mean_of(x: Padded, axes: Sequence[int]) -> SDVariable:
    total = widened(x.filled(0, axes).array).sum(axes, keepdims=True)
    counts = [variable_of(span.size) for a in axes for span in x.axes[a]]
    return total / cast(math.prod(counts[1:], start=counts[0]), total.dtype)


def _reduced(x: Padded, axes: Sequence[int]) -> list[Axis]:
    return [SINGLE if a in axes else axis for a, axis in enumerate(x.axes)]


@padding_rule.register
def _mean(op: Mean, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    (x,) = inputs
    if set(x.padded_axes).isdisjoint(op.axes):
        return _ignoring(None, op, inputs)
    axes = [axis for a, axis in enumerate(_reduced(x, op.axes)) if op.keepdims or a not in op.axes]
    mean = cast(_mean_of(x, op.axes), x.array.dtype)
    return [Padded(mean.reshape([axis.room for axis in axes]), axes)]


@padding_rule.register
def _normalize(op: Normalize, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    x, *affine = aligned(inputs, broadcast_labels(op, len(inputs[0].axes)))[0]
    if set(x.padded_axes).isdisjoint(op.axes):
        return _ignoring(None, op, inputs)
    wide, reduced = widened(x.array), _reduced(x, op.axes)
    mean = _mean_of(x, op.axes) if op.center else array.zeros([a.room for a in reduced], wide.dtype)
    variance = _mean_of(Padded(square(wide - mean), x.axes), op.axes)
    y = (wide - mean) * rsqrt(variance + op.epsilon)
    y = cast(y * affine[0].array + affine[1].array if affine else y, x.array.dtype)
    return [Padded(y, x.axes), Padded(mean, reduced), Padded(variance, reduced)]


@padding_rule.register
def _sum_to(op: SumTo, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    x, wanted = inputs[0], known_sizes(inputs[1])
    extra = len(x.axes) - len(wanted)
    sizes = [*[1] * extra, *wanted]
    summed = [a for a, size in enumerate(sizes) if size == 1 != x.sizes[a]]
    x = Padded(
        cast(x.filled(0, summed).array.sum(summed, keepdims=True), op.outputs[0].dtype),
        _reduced(x, summed),
    )
    for a, size in enumerate(sizes):
        if size != x.sizes[a]:  # it is 1 at some sizes only
            is_single = equal(size, 1)
            require(is_single | equal(size, x.sizes[a]), "gets dims that do not broadcast")
            x = x.resized(a, x.sizes[a], max(x.axes[a].room, 1))
            total = x.filled(0, [a]).array.sum(a, keepdims=True)
            x = Padded(array.where(variable_of(is_single), total, x.array), x.axes).resized(a, size)
    return [Padded(x.array.reshape(x.array.shape[extra:]), x.axes[extra:])]


@padding_rule.register
def _order(op: Ordering, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    # Equal entries keep their order, so padding that is as late as any entry comes last.
    x, a = inputs[0].compact([op.axis]), op.axis
    lowest, highest = value_range(x.array.dtype)
    latest = lowest if op.descending else math.nan if x.array.dtype in FLOATS else highest
    args, axis = [x.filled(latest, [a]).array], x.axes[a]
    if isinstance(op, TopK):
        (k,) = known_sizes(inputs[1])
        require(k <= axis.size, "gets an axis with fewer than k entries")
        axis = Axis.of(k, min(most(k), axis.room))
        args.append(literal(axis.room))
    return [x.with_axis(a, y, axis) for y in op.rebuilt(args).outputs]


@padding_rule.register
def _search(op: SearchSorted, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    vector, values = inputs[0].compact(), inputs[1]
    latest = math.nan if vector.array.dtype in FLOATS else value_range(vector.array.dtype)[1]
    places = op.rebuilt([vector.filled(latest).array, values.array]).outputs[0]
    return [Padded(minimum(places, variable_of(vector.sizes[0])), values.axes)]


@padding_rule.register
def _true_places(op: TruePlaces, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    mask, axis = inputs[0].compact().filled(False), Axis.of(*known_sizes(inputs[1]))
    places = op.rebuilt([mask.array, literal(axis.room)]).outputs[0]
    return [Padded(minimum(places, variable_of(mask.sizes[0])), [axis])]


@padding_rule.register
def _suppress(op: NonMaxSuppression, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    (boxes, scores), _ = aligned([x.compact() for x in inputs[:2]], ["nc", "n"], "n")
    axis = Axis.of(*known_sizes(inputs[2]))
    args = boxes.array, scores.filled(-math.inf).array, literal(axis.room)
    return [Padded(op.rebuilt([*args, *(x.array for x in inputs[3:])]).outputs[0], [axis])]


@padding_rule.register
def _attend(op: Attention, inputs: Sequence[Padded], walk: Walk) -> Sequence[Padded]:
    q, k, v = (x.compact([1]) if op.causal else x for x in inputs[:3])
    g = "h" if q.axes[2] == k.axes[2] else "g"
    labels = ["bthd", f"bs{g}d", f"bs{g}e", *("bhts"[4 - len(x.axes) :] for x in inputs[3:])]
    (q, k, v, *masks), padded = aligned([q, k, v, *inputs[3:]], labels)
    if "g" in padded or ("h" in padded and g == "g" and k.axes[2] != SINGLE):
        raise CannotPad("the number of its grouped heads varies")
    args = [q.filled(0, [3]).array, k.filled(0, [1, 3]).array, v.filled(0, [1]).array]
    mask = [x.array for x in masks]
    if "s" in padded:
        mask = [keeping(array.expand_dims(~padded["s"].is_padding(), range(3)), *mask)]
    node = op.rebuilt([*args, *mask])
    return labelled(node, q, AxisRule(labels, ["bthe"]), padded)
