"""Finds attention where it is spelled out as two products around a softmax."""

import math

from samediff.compiler.passes.patterns import fusing, inputs_if, scalar, split_factor
from samediff.graph import DynamicCustomOp, SDVariable
from samediff.graph.rewrite import Variables, rewrite
from samediff.graph.types import may_broadcast_to
from samediff.ops.array import expand_dims, squeeze, transpose
from samediff.ops.array.shapes import Transpose
from samediff.ops.linalg.products import Product
from samediff.ops.nn.attention import Attention
from samediff.ops.nn.softmaxes import Softmax

# Axes are named batch, heads, queries, keys, and the sizes of a key and a value.
_SCORE_AXES = {3: "bts", 4: "bhts"}


def fuse_attention(outputs: Variables) -> Variables:
    """Replaces softmax(scale q kᵀ + mask) v by one op, in whatever layout it is written."""
    return rewrite(outputs, _fuse)


def _fuse(op: DynamicCustomOp) -> Variables | None:
    if not isinstance(op, Product) or not isinstance(softmax := op.args[0].op, Softmax):
        return None
    (scores,), value = softmax.args, op.args[1]
    if scores.ndim not in _SCORE_AXES or softmax.axis % scores.ndim != scores.ndim - 1:
        return None
    for unmasked, mask in _unmaskings(scores):
        product, scale = split_factor(unmasked)
        if not isinstance(product.op, Product) or product.shape != scores.shape:
            continue
        axes = _SCORE_AXES[scores.ndim]
        first, second = product.op.subscripts, op.subscripts
        q_axes, k_axes = (_renamed(letters, first.out, axes, "d") for letters in (first.a, first.b))
        v_axes, out_axes = (
            _renamed(letters, second.a, axes, "e") for letters in (second.b, second.out)
        )
        roles = zip((q_axes, k_axes, v_axes, out_axes), ("td", "sd", "se", "te"), strict=True)
        if any(sorted(found) != sorted(axes[:-2] + own) for found, own in roles):
            continue
        (query, q_scale), (key, k_scale) = map(_unscaled, product.op.args)
        layouts = (query, q_axes, "bthd"), (key, k_axes, "bshd"), (value, v_axes, "bshe")
        if len({tuple(x.shape[have.index(a)] for a in axes[:-2]) for x, have, _ in layouts}) > 1:
            continue  # the products broadcast
        masks = [] if mask is None else [mask]
        with fusing(op, [*product.op.args, value, *masks]):
            inputs = [_arranged(*layout) for layout in layouts]
            inputs += [
                _arranged(expand_dims(m, range(len(axes) - m.ndim)), axes, "bhts") for m in masks
            ]
            result = Attention.of(*inputs, scale=scale * q_scale * k_scale)
            return [_arranged(result, "bthe", out_axes)]
    return None


def _unmaskings(scores: SDVariable) -> list[tuple[SDVariable, SDVariable | None]]:
    """The ways to read `scores` as a value with a mask."""
    if args := inputs_if(scores, "add"):
        return [(a, b) for a, b in (args, args[::-1]) if may_broadcast_to(b.shape, a.shape)]
    if args := inputs_if(scores, "where"):
        condition, a, b = args
        if scalar(b) == -math.inf:
            return [(a, condition)]
        if scalar(a) == -math.inf:
            return [(b, ~condition)]
    return [(scores, None)]


def _unscaled(x: SDVariable) -> tuple[SDVariable, float]:
    """`x` as a value times a number, looking behind a transpose too."""
    x, factor = split_factor(x)
    if isinstance(x.op, Transpose) and (inner := split_factor(x.op.args[0]))[1] != 1:
        return x.op.rebuilt([inner[0]]).outputs[0], factor * inner[1]
    return x, factor


def _renamed(letters: str, old: str, new: str, other: str) -> str:
    return "".join(new[old.index(letter)] if letter in old else other for letter in letters)


def _arranged(x: SDVariable, have: str, want: str) -> SDVariable:
    """`x` with its axes in another order, gaining or losing a head axis of size 1."""
    if "h" in want and "h" not in have:
        x, have = expand_dims(x, 0), "h" + have
    elif "h" in have and "h" not in want:
        x, have = squeeze(x, have.index("h")), have.replace("h", "")
    return transpose(x, [have.index(letter) for letter in want])
