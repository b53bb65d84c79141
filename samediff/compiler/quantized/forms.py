"""Sees a float array as stored values and their scales, through whatever has moved it since.

```text
before:   concatenate([dequantize(a, s), dequantize(b, t)]).T * f
form:     values concatenate([a, b]).T, scale concatenate([s, t]).T * f
```
"""

import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from samediff.compiler.kernels.rows.matrix import only_reshapes
from samediff.compiler.quantized.ops import Rounded
from samediff.graph import DynamicCustomOp, SDVariable, cast, known_value, literal
from samediff.graph.context import deriving
from samediff.graph.types import FLOAT32, FLOATS, NARROW, concrete, pad_rank, replace_dim
from samediff.ops.array import broadcast_to, concatenate, reshape
from samediff.ops.array.conversion import Cast
from samediff.ops.array.joining import Concatenate, Split
from samediff.ops.array.shapes import Transpose
from samediff.ops.array.sizes import as_sizes
from samediff.ops.nn.quantization import Dequantize, FakeQuantize, Quantize

V = SDVariable


class Form(NamedTuple):
    """(values - zero) × scale. Each dim of the scale divides that of the values, into blocks.

    `zero` has the scale's shape, or is None for 0.
    """

    values: V
    scale: V
    zero: V | None = None

    def moved(self, values: V, move: Callable[[V], V]) -> "Form":
        """With other values, and the scale and the zero point moved to suit them."""
        return Form(values, move(self.scale), None if self.zero is None else move(self.zero))


def forms_of(ops: Sequence[DynamicCustomOp], fed: Container[V]) -> dict[V, Form]:
    """The form of each output that has one. Scales are never `fed`."""
    forms: dict[V, Form] = {}
    for op in (each for each in ops if each.args and 0 not in each.outputs[0].shape):
        with deriving(op.sd, op.name, op.location):
            if found := _first_form(op, fed):
                forms[op.outputs[0]] = found
            elif not forms.keys().isdisjoint(op.args) and op.outputs[0].dtype in FLOATS:
                forms.update(zip(op.outputs, _after(op, forms, fed), strict=False))
    return forms


def number_of(x: V) -> float | None:
    """The value of all of its elements, if that is one constant."""
    value = known_value(x) if x._static else None
    return float(value.flat[0]) if value is not None and (value == value.flat[0]).all() else None


def _first_form(op: DynamicCustomOp, fed: Container[V]) -> Form | None:
    x, y = op.args[0], op.outputs[0]
    if isinstance(op, Cast) and (x.dtype in NARROW or x.dtype == "int8") and y.dtype.itemsize > 1:
        fits = y.dtype in FLOATS or (y.dtype == "int32" and x.dtype == "int8")
        return Form(x, reshape(literal(1, FLOAT32), [1] * x.ndim)) if fits else None
    if not isinstance(op, Dequantize | FakeQuantize) or any(each in fed for each in op.args[1:]):
        return None
    _, scale, zero = op.args
    if zero.dtype.itemsize > 1 or y.dtype.itemsize > 4:
        return None
    is_centered = number_of(zero) == 0
    if isinstance(op, FakeQuantize) and x in fed and is_centered and (step := number_of(scale)):
        is_widened = isinstance(x.op, Cast) and x.op.args[0].dtype.itemsize == 2
        source = x.op.args[0] if x.op and is_widened and x.op.args[0].dtype in FLOATS else x
        x = Rounded.of(source, reciprocal=1 / step, dtype=zero.dtype)
    elif isinstance(op, FakeQuantize):
        x = Quantize.of(*op.args)
    scale = cast(scale, FLOAT32)
    if not is_centered:
        scale, zero = scale + 0 * (zero := cast(zero, FLOAT32)), zero + 0 * scale
    form = Form(x, scale, None if is_centered else zero)
    return form.moved(x, lambda each: reshape(each, pad_rank(each.shape, x.ndim)))


def _after(op: DynamicCustomOp, forms: dict[V, Form], fed: Container[V]) -> list[Form]:
    y = op.outputs[0]
    if isinstance(op, Concatenate):
        return _joined([forms[x] for x in op.args], op.axis) if forms.keys() >= {*op.args} else []
    if op.op_name == "multiply":
        x, factor = op.args if op.args[0] in forms else op.args[::-1]
        return [] if y in fed or x.shape != y.shape else _scaled(forms[x], cast(factor, FLOAT32))
    if (form := forms.get(op.args[0])) is None:
        return []
    if isinstance(op, Cast) or op.op_name == "identity":
        return [form]
    if isinstance(op, Transpose):
        return [form.moved(op.rebuilt([form.values]).outputs[0], lambda x: x.transpose(op.axes))]
    if isinstance(op, Split):
        return _parted(form, op)
    if only_reshapes(op) and (counts := _reshaped(form, concrete(y.shape))) is not None:
        return [form.moved(reshape(form.values, y.shape), lambda x: reshape(x, counts))]
    return []


def _scaled(form: Form, factor: V) -> list[Form]:
    """As a folded batch norm scales each output's weights."""
    pairs = zip(concrete(form.scale.shape), pad_rank(factor.shape, form.scale.ndim), strict=True)
    if any(count != size and 1 not in (count, size) for count, size in pairs):
        return []
    scale = form.scale * factor
    return [Form(form.values, scale, None if form.zero is None else form.zero + 0 * scale)]


def _joined(parts: Sequence[Form], axis: int) -> list[Form]:
    kinds = {(x.values.dtype, x.zero is None, replace_dim(x.scale.shape, axis, 1)) for x in parts}
    if len(kinds) > 1 or any(x.scale.shape[axis] not in (1, x.values.shape[axis]) for x in parts):
        return []
    values, first = concatenate([x.values for x in parts], axis), parts[0]
    step, *others = {number_of(x.scale) for x in parts}
    if first.zero is None and step is not None and not others and first.scale.shape[axis] == 1:
        return [first._replace(values=values)]

    def join(fields: Sequence[V]) -> V:
        pairs = zip(fields, parts, strict=True)
        spread = [
            broadcast_to(x, replace_dim(x.shape, axis, p.values.shape[axis])) for x, p in pairs
        ]
        return concatenate(spread, axis)

    zeros = [x.zero for x in parts if x.zero is not None]
    return [Form(values, join([x.scale for x in parts]), join(zeros) if zeros else None)]


def _parted(form: Form, op: Split) -> list[Form]:
    lengths = as_sizes([y.shape[op.axis] for y in op.outputs])
    values = Split.node(form.values, lengths, axis=op.axis).outputs
    if (count := form.scale.shape[op.axis]) == 1:
        return [form._replace(values=each) for each in values]
    if count != form.values.shape[op.axis]:
        return []
    fields = (Split.node(x, lengths, axis=op.axis).outputs for x in form[1:] if x is not None)
    return list(itertools.starmap(Form, zip(values, *fields, strict=True)))


def _reshaped(form: Form, shape: Sequence[int]) -> list[int] | None:
    """The scale's shape for values of that shape, if each block is still a box."""

    def changes(sizes: Sequence[int], counts: Sequence[int]) -> list[tuple[int, int]]:
        """The ranges of flat strides at which the scale changes."""
        ranges: list[tuple[int, int]] = []
        for axis in (a for a in reversed(range(len(sizes))) if counts[a] > 1):
            end = math.prod(sizes[axis:])
            is_next = ranges and ranges[-1][1] == end // counts[axis]
            ranges.append((ranges.pop()[0] if is_next else end // counts[axis], end))
        return ranges

    old, counts = changes(concrete(form.values.shape), concrete(form.scale.shape)), []
    for axis, size in enumerate(shape):
        end = math.prod(shape[axis:])
        start = next((low for low, high in old if low < end <= high), end)
        counts.append(min(end // start, size))
    divides = all(size % count == 0 for size, count in zip(shape, counts, strict=True))
    return counts if divides and changes(shape, counts) == old else None
