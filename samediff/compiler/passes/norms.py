"""Finds layer norm and RMS norm where they are spelled out in small ops."""

from samediff.compiler.passes.patterns import fusing, inputs_if, scalar, split_factor, split_scalar
from samediff.graph import DynamicCustomOp, SDVariable
from samediff.graph.rewrite import Variables, rewrite
from samediff.graph.types import element_count
from samediff.ops.math.reductions import Mean, Sum
from samediff.ops.nn.normalization import Normalize


def fuse_norms(outputs: Variables) -> Variables:
    """Replaces `d / sqrt(mean(d²) + epsilon)` by one op, with `d = x - mean(x)` if that is so."""
    return rewrite(outputs, _fuse)


def _fuse(op: DynamicCustomOp) -> Variables | None:
    for deviation, radicand in _over_root(op):
        variance, epsilon = split_scalar(radicand, "add") or (radicand, 0.0)
        squares, axes = _averaged(variance)
        if not axes or _squared(squares) is not deviation:
            continue
        x, center = deviation, False
        if args := inputs_if(deviation, "subtract"):
            source, mean_axes = _averaged(args[1])
            if source is args[0] and mean_axes == axes:
                x, center = source, True
        with fusing(op, [x]):
            return [Normalize.of(x, axes=axes, epsilon=epsilon, center=center)]
    return None


def _over_root(op: DynamicCustomOp) -> list[tuple[SDVariable, SDVariable]]:
    """The ways to read the node as a / sqrt(b)."""
    if op.op_name == "divide":
        return [(op.args[0], b) for b in inputs_if(op.args[1], "sqrt")]
    if op.op_name != "multiply":
        return []
    return [(a, b) for a, factor in (op.args, op.args[::-1]) for b in _inverse_root_of(factor)]


def _inverse_root_of(x: SDVariable) -> tuple[SDVariable, ...]:
    roots = inputs_if(x, "reciprocal")
    if (args := inputs_if(x, "divide")) and args[0]._static and scalar(args[0]) == 1:
        roots = args[1:]
    return inputs_if(roots[0], "sqrt") if roots else inputs_if(x, "rsqrt")


def _averaged(x: SDVariable) -> tuple[SDVariable, tuple[int, ...]]:
    """What `x` is the mean of, and over which axes; none unless it keeps them."""
    total, factor = split_factor(x)
    op = total.op
    if isinstance(op, Mean | Sum) and op.keepdims:
        count = 1 if isinstance(op, Mean) else element_count([op.args[0].shape[a] for a in op.axes])
        if count and factor == 1 / count:
            return op.args[0], op.axes
    return x, ()


def _squared(x: SDVariable) -> SDVariable | None:
    args = inputs_if(x, "square", "multiply", "integer_power")
    is_square = args and args[0] is args[-1] and x.op and x.op.attributes.get("exponent", 2) == 2
    return args[0] if is_square else None
