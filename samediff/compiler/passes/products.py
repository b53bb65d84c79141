"""Merges products that share their left operand, such as attention's three projections."""

import math
from collections.abc import Hashable

from samediff.compiler.device import on_gpu
from samediff.graph import DynamicCustomOp, SDVariable, VariableType
from samediff.graph.context import MERGED, deriving
from samediff.graph.rewrite import Variables, translate, with_args
from samediff.graph.traversal import consumers, sorted_ops
from samediff.graph.types import concrete, element_count, is_concrete
from samediff.ops.array import concatenate
from samediff.ops.array.joining import Split
from samediff.ops.array.sizes import as_sizes
from samediff.ops.linalg.products import MatMul

# With more rows each product fills the device by itself, and splitting the result costs a copy.
_MOST_ROWS = 1024
# A CPU has no launches to save. With larger weights, joining and splitting took more than it gave.
_LARGEST_WEIGHT_ON_CPU = 128 * 128


def merge_products(outputs: Variables, most_rows: float = _MOST_ROWS) -> Variables:
    """Multiplies by the weights side by side, adds all biases at once, and splits the result."""
    readers = consumers(outputs)
    groups: dict[Hashable, list[DynamicCustomOp]] = {}
    for op in sorted_ops(outputs):
        if isinstance(op, MatMul) and _is_weight(op.args[1], 2):
            rows = element_count(op.args[0].shape[:-1])
            pays = on_gpu() or math.prod(concrete(op.args[1].shape)) <= _LARGEST_WEIGHT_ON_CPU
            if pays and rows is not None and rows <= most_rows:
                groups.setdefault(op.args[0], []).append(op)

    def bias_addition(op: DynamicCustomOp) -> tuple[SDVariable, SDVariable] | None:
        reader, *others = readers[y := op.outputs[0]]
        if others or reader is None or reader.op_name != "add":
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
    new = translate(outputs, lambda op, args: with_args(op, args).outputs, redirect=redirect)
    return [new[output] for output in outputs]


def _is_weight(x: SDVariable, rank: int) -> bool:
    is_held = x.kind in (VariableType.VARIABLE, VariableType.CONSTANT)
    return is_held and x.ndim == rank and is_concrete(x.shape)
