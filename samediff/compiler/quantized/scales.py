"""Merges the constant factors on the way to a rounding, which take longer than a short product.

```text
before:   round(relu(sums * s + b + r * t) * m / u)
after:    round(relu(sums * (s m / u) + b m / u + r * (t m / u)))
```
"""

from samediff.compiler.quantized.ops import Rounded
from samediff.graph import DynamicCustomOp, SDVariable, cast, known_value, literal
from samediff.graph.context import deriving
from samediff.graph.rewrite import Variables, redirected
from samediff.graph.traversal import consumers, fed_values, leaves, sorted_ops
from samediff.graph.types import FLOAT32, FLOATS, element_count
from samediff.ops.nn.activations import relu

V = SDVariable

_MOST_STEPS = 12


def merge_scales(outputs: Variables) -> Variables:
    """Moves each int8 rounding's step back through the nodes that only it needs."""
    ops = sorted_ops(outputs)
    if not (roundings := [op for op in ops if isinstance(op, Rounded) and op.dtype == "int8"]):
        return outputs
    fed = fed_values(ops, leaves(outputs))
    readers = consumers(outputs)

    def own_step(x: V) -> DynamicCustomOp | None:
        """What makes `x`, if a factor can move through it."""
        op = x.op
        if op is None or op.op_name not in ("cast", "multiply", "add", "relu") or x not in fed:
            return None
        is_narrow = all(each.dtype in FLOATS and each.dtype.itemsize <= 4 for each in op.args)
        fits = all(each.shape == x.shape if each in fed else _is_row(each) for each in op.args)
        return op if is_narrow and fits and len(readers[x]) == 1 else None

    def restores_bytes(x: V) -> bool:
        while (op := own_step(x)) and len(varying := [y for y in op.args if y in fed]) == 1:
            (x,) = varying
        return x.op is not None and x.op.op_name == "cast" and x.op.args[0].dtype == "int8"

    def times(x: V, factor: V, steps: int) -> V:
        if steps and (op := own_step(x)):
            first, *rest = sorted(op.args, key=lambda each: each not in fed)
            if op.op_name == "cast":
                return times(first, factor, steps - 1)
            if op.op_name == "multiply" and rest[0] not in fed:
                return times(first, factor * cast(rest[0], FLOAT32), steps - 1)
            if op.op_name == "relu" and _is_positive(factor):
                return relu(times(first, factor, steps - 1))
            # Scaled apart, a second float term would reach memory as float32.
            if op.op_name == "add" and sum(y in fed and not restores_bytes(y) for y in op.args) < 2:
                a, b = (times(each, factor, steps - 1) for each in op.args)
                return a + b
        return cast(x, FLOAT32) * factor

    redirect = {}
    for op in (each for each in roundings if own_step(each.args[0])):
        with deriving(op.sd, op.name, op.location):
            scaled = times(op.args[0], literal(op.reciprocal, FLOAT32), _MOST_STEPS)
            redirect[op.outputs[0]] = Rounded.of(scaled, reciprocal=1.0, dtype=op.dtype)
    return redirected(outputs, redirect)


def _is_row(x: V) -> bool:
    return not x.ndim or element_count(x.shape) == x.shape[-1]


def _is_positive(x: V) -> bool:
    return (value := known_value(x)) is not None and bool((value > 0).all())
