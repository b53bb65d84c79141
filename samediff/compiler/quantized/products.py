"""Runs products on stored values where the device can, and else holds their weights small."""

import math
from collections.abc import Mapping

from samediff.compiler.job import Choice, Job
from samediff.compiler.kernels.kernel import Refusal
from samediff.compiler.quantized.forms import Form, forms_of, number_of
from samediff.compiler.quantized.ops import (
    Expanded,
    Paired,
    Rounded,
    WideConv,
    WideProduct,
    outgrows_its_image,
)
from samediff.compiler.target import Target
from samediff.graph import DynamicCustomOp, SDVariable, cast
from samediff.graph.context import deriving
from samediff.graph.rewrite import Variables, redirected
from samediff.graph.rules import axis_rule
from samediff.graph.traversal import fed_values, leaves, sorted_ops
from samediff.graph.types import FLOAT8S, FLOAT32, FLOATS, INT32, NIBBLES, concrete, is_concrete
from samediff.ops.array import reshape
from samediff.ops.array.conversion import Cast
from samediff.ops.cnn.convolution import Conv
from samediff.ops.linalg.products import Product
from samediff.ops.nn.quantization import FakeQuantize

V = SDVariable

_NAME = "quantised product"
_FIRST_CAPABILITY = {"int8": 7.5, "float8_e4m3fn": 8.9, "float8_e5m2": 8.9}
_LONGEST_SUM = 2**17 - 1  # of products of bytes, in int32
_SCALES_IN_16_BITS = 2**-14, 2**7


def narrow_products(outputs: Variables, job: Job) -> Variables:
    """Gives each product with a stored operand its kernel, and says which."""
    ops = sorted_ops(outputs)
    fed = fed_values(ops, leaves(outputs))
    forms = forms_of(ops, fed) if all(is_concrete(y.shape) for y in outputs) else {}
    redirect: dict[V, V] = {}
    for op in ops:
        if op.bodies and not forms.keys().isdisjoint(op.args):
            job.choices.append(Choice("loop or branch with few weights", "floats", ()))
        if not isinstance(op, Product | Conv) or op.outputs[0] not in fed:
            continue
        if forms.keys().isdisjoint(op.args):
            continue
        with deriving(op.sd, op.name, op.location):
            try:
                found = [forms.get(x) for x in op.args]
                redirect[op.outputs[0]] = _in_8_bits(op, found, job.target)
                choice = _on_matrix_units(op, forms[op.args[0]])
                redirect |= _restored(op.args[0], forms)
            except Refusal as refusal:
                is_held = job.target.is_cuda and op.outputs[0].dtype in FLOATS
                small = [x for x in op.args if x in forms and x not in fed and x.ndim and is_held]
                redirect |= {x: _expanded(forms[x], x) for x in small if x not in redirect}
                how = f", from {forms[small[0]].values.dtype} weights" if small else ""
                choice = Choice(_NAME, f"floats{how}", (f"8-bit matrix units: {refusal}",))
        job.choices.append(choice)
    return redirected(outputs, redirect)


def _on_matrix_units(op: Product | Conv, first: Form) -> Choice:
    if isinstance(op, Conv) and outgrows_its_image(op, *(concrete(x.shape) for x in op.args)):
        reason = "cuDNN in int8: its window is larger than its input or its result"
        return Choice(_NAME, "our kernel for bytes if that takes it, else floats", (reason,))
    return Choice(_NAME, f"{first.values.dtype} matrix units", ())


def _restored(x: V, forms: Mapping[V, Form]) -> dict[V, V]:
    """Has the other readers of a rounded value, such as a residual sum, read its bytes too."""
    while isinstance(x.op, Cast) and x.op.args[0] in forms:
        x = x.op.args[0]
    values, scale, _ = forms[x]
    is_rounded_here = isinstance(x.op, FakeQuantize) and isinstance(values.op, Rounded)
    return {x: cast(cast(values, FLOAT32) * scale, x.dtype)} if is_rounded_here else {}


def _expanded(form: Form, like: V) -> V:
    values, stored = form.values, form.values.dtype
    return Expanded.of(
        Paired.of(values) if stored in NIBBLES else values,
        *(x for x in form[1:] if x is not None),
        stored=stored,
        dtype=like.dtype,
        shape=concrete(like.shape),
    )


def _in_8_bits(op: Product | Conv, forms: list[Form | None], target: Target) -> V:
    (a, b), y = forms, op.outputs[0]
    if not target.is_cuda:
        raise Refusal("they need an NVIDIA GPU")
    if a is None or b is None:
        raise Refusal("only one operand is rounded")
    dtypes = {a.values.dtype, b.values.dtype}
    is_float = dtypes <= FLOAT8S and dtypes != {"float8_e5m2"}
    if not is_float and [*map(str, dtypes)] != ["int8"]:
        raise Refusal(f"they do not multiply {a.values.dtype} by {b.values.dtype}")
    if target.capability < (needed := _FIRST_CAPABILITY[a.values.dtype.name]):
        raise Refusal(f"{a.values.dtype} needs compute capability {needed} or more")
    if a.zero is not None or b.zero is not None:
        raise Refusal("a zero point is not 0")
    scale = _at_result(op, 0, a) * _at_result(op, 1, b)
    if not is_float and _summed_length(op) > _LONGEST_SUM:
        raise Refusal("its sums may not fit in int32")
    if isinstance(op, Conv):
        if is_float or op.groups > 1 or y.ndim != 4 or {*op.dilation} != {1}:
            raise Refusal("they take only 2-D convolutions of int8, with no groups or dilation")
        return cast(WideConv.of(a.values, b.values, **op.attributes) * scale, y.dtype)
    first, second, out = op.subscripts
    if any(
        a.values.shape[first.index(c)] != b.values.shape[second.index(c)]
        for c in {*first} & {*second}
    ):
        raise Refusal("its operands broadcast")
    if not is_float and y.dtype in FLOATS and math.prod(concrete(y.shape[:-1])) == 1:
        raise Refusal("one row takes only as long as reading the weights")
    operands, equation = (a.values, b.values), f"{first},{second}->{out}"
    scales = tuple(number_of(each.scale) or 0 for each in (a, b))
    if is_float and _SCALES_IN_16_BITS[0] <= min(scales) <= max(scales) <= _SCALES_IN_16_BITS[1]:
        return WideProduct.of(*operands, equation=equation, dtype=y.dtype, scales=scales)
    sums = WideProduct.of(*operands, equation=equation, dtype=FLOAT32 if is_float else INT32)
    if y.dtype not in FLOATS:
        return sums
    wide = y.dtype if y.dtype.itemsize > FLOAT32.itemsize else FLOAT32
    return cast(cast(sums, wide) * cast(scale, wide), y.dtype)


def _at_result(op: DynamicCustomOp, place: int, form: Form) -> V:
    """An operand's scale, laid out to multiply the result."""
    rule, counts = axis_rule(op), concrete(form.scale.shape)
    assert rule is not None
    labels, kept = rule.inputs[place], [x for x in rule.outputs[0] if x not in rule.mixed]
    varied = [axis for axis, count in enumerate(counts) if count > 1]
    if any(labels[a] not in kept or counts[a] != form.values.shape[a] for a in varied):
        raise Refusal("a scale changes along the sum")
    if len(varied) > 1:
        raise Refusal("a scale changes along several axes")
    sizes = {labels[axis]: counts[axis] for axis in varied}
    return reshape(form.scale, [sizes.get(label, 1) for label in rule.outputs[0]])


def _summed_length(op: Product | Conv) -> int:
    shape = concrete(op.args[1].shape)
    if isinstance(op, Conv):
        return math.prod(concrete(op._maps_first(shape))[1:])
    pairs = zip(op.subscripts.b, shape, strict=True)
    return math.prod(size for letter, size in pairs if letter not in op.subscripts.out)
