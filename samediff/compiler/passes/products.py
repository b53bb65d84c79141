"""Runs products that share their left operand, such as attention's projections, as one or apart."""

import math
import operator
from collections.abc import Hashable

from samediff.compiler.patterns import Value, node
from samediff.compiler.target import Target
from samediff.graph import DynamicCustomOp, SDVariable, VariableType
from samediff.graph.context import MERGED, deriving
from samediff.graph.pins import pin_of
from samediff.graph.rewrite import Variables, redirected
from samediff.graph.traversal import consumers, leaves, sorted_ops
from samediff.graph.types import concrete, element_count, is_concrete
from samediff.ops.array import concatenate, reshape
from samediff.ops.array.joining import Split
from samediff.ops.array.sizes import as_sizes
from samediff.ops.linalg.products import MatMul
from samediff.ops.nn.attention import Attention

# With more rows each product fills the device by itself, and splitting the result costs a copy.
_MOST_ROWS = 1024
# A CPU has no launches to save. With larger weights, joining and splitting took more than it gave.
_LARGEST_WEIGHT_ON_CPU = 128 * 128


def merge_products(outputs: Variables, target: Target, most_rows: float = _MOST_ROWS) -> Variables:
    """Multiplies by the weights side by side, adds all biases at once, and splits the result."""
    readers = consumers(outputs)
    groups: dict[Hashable, list[DynamicCustomOp]] = {}
    for op in sorted_ops(outputs):
        if isinstance(op, MatMul) and _is_weight(op.args[1], 2):
            rows = element_count(op.args[0].shape[:-1])
            pays = (
                not target.is_cpu or math.prod(concrete(op.args[1].shape)) <= _LARGEST_WEIGHT_ON_CPU
            )
            if pays and rows is not None and rows <= most_rows:
                groups.setdefault((op.args[0], pin_of(op)), []).append(op)

    def bias_addition(op: DynamicCustomOp) -> tuple[SDVariable, SDVariable] | None:
        reader, *others = readers[y := op.outputs[0]]
        if others or reader is None or reader.op_name != "add" or pin_of(reader) != pin_of(op):
            return None
        bias = reader.args[reader.args[0] is y]
        return (
            (reader.outputs[0], bias)
            if _is_weight(bias, 1) and bias.shape == y.shape[-1:]
            else None
        )

    redirect: dict[SDVariable, SDVariable] = {}
    for group in (group for group in groups.values() if len(group) > 1):
        biases = dict(found for op in group if (found := bias_addition(op)))
        biases = biases if len(biases) == len(group) else {}
        results = list(biases) or [op.outputs[0] for op in group]
        kernels = [op.args[1] for op in group]
        with deriving(group[0].sd, MERGED.join(y.name for y in results), group[0].location):
            merged = MatMul.of(group[0].args[0], concatenate(kernels, 1))
            merged = merged + concatenate(list(biases.values())) if biases else merged
            widths = as_sizes([concrete(kernel.shape)[1] for kernel in kernels])
            redirect.update(
                zip(results, Split.node(merged, widths, axis=merged.ndim - 1).outputs, strict=True)
            )
    return redirected(outputs, redirect)


_PRODUCT = node(MatMul, Value("x"), Value("kernel"))
_AFFINE = _PRODUCT + Value("bias") | _PRODUCT
_PACKED = node(Split, _AFFINE | node("reshape", _AFFINE))


def split_products(outputs: Variables) -> Variables:
    """Splits the weights of attention's packed projection, where splitting its result is a copy."""
    readers = consumers(outputs)
    redirect: dict[SDVariable, SDVariable] = {}
    heads = {x for op in sorted_ops(outputs) if isinstance(op, Attention) for x in op.args[:3]}
    parts = (x.op.args[0] if x.op and x.op.op_name == "reshape" else x for x in heads)
    for op in {part.op for part in parts if isinstance(part.op, Split)}:
        packed = op.args[0]
        for m in _PACKED.search(op.outputs[0]):
            kernel, bias, width = m["kernel"], m.bound.get("bias"), packed.shape[-1]
            fits = op.axis == packed.ndim - 1 and kernel.shape[1:] == (width,)
            is_private = all(len(readers[each.outputs[0]]) == 1 for each in m.nodes[1:])
            is_plain = all(each.op_name != "cast" for each in m.nodes)
            if (
                not fits
                or not is_private
                or not is_plain
                or (bias is not None and bias.shape != (width,))
            ):
                continue
            if math.prod(concrete(packed.shape[:-1])) > _MOST_ROWS:
                with deriving(
                    op.sd, MERGED.join(each.name for each in m.nodes[:0:-1]), op.location
                ):
                    results = [
                        m["x"] @ part for part in Split.node(kernel, op.args[1], axis=1).outputs
                    ]
                    if bias is not None:
                        results = list(
                            map(operator.add, results, Split.node(bias, op.args[1]).outputs)
                        )
                    redirect.update(
                        (y, reshape(new, y.shape))
                        for y, new in zip(op.outputs, results, strict=True)
                    )
            break
    return redirected(outputs, redirect)


def _is_weight(x: SDVariable, rank: int) -> bool:
    source = x
    while source.op is not None and source.op.op_name in ("reshape", "transpose"):
        source = source.op.args[0]
    is_rounded = source.op is not None and source.op.op_name.endswith("quantize")
    held = leaves([x]) if is_rounded else [x]
    is_held = all(each.kind in (VariableType.VARIABLE, VariableType.CONSTANT) for each in held)
    return is_held and x.ndim == rank and is_concrete(x.shape)
