"""A depthwise convolution in one launch with its neighbours.

```text
h = silu(x);  y = silu(conv(h, w) + b);  m = mean(y, (1, 2))      reads x      writes y, m
```
"""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp

from samediff.compiler.kernels.cuda.launch import require_launches
from samediff.compiler.kernels.depthwise.tiling import THREADS, Tiling, is_depthwise
from samediff.compiler.kernels.formulas.statements import formulas, pointers, statements
from samediff.compiler.kernels.formulas.values import C_TYPES, KernelValue
from samediff.compiler.kernels.kernel import Site
from samediff.compiler.kernels.regions import Region, RegionKernel, is_translatable, unfolded
from samediff.graph import DynamicCustomOp, SDVariable
from samediff.graph.context import deriving
from samediff.graph.rewrite import Variables, redirected, rewrite
from samediff.graph.rules import is_product
from samediff.graph.traversal import consumers, sorted_ops
from samediff.graph.types import FLOATS, at_least_float32, concrete
from samediff.ops.array import moveaxis
from samediff.ops.array.conversion import Cast
from samediff.ops.array.shapes import Transpose
from samediff.ops.cnn.convolution import Conv
from samediff.ops.elementwise import Elementwise
from samediff.ops.math.reductions import Mean

_Readers = Mapping[SDVariable, Sequence[DynamicCustomOp | None]]
_LONGEST_CHAIN = 8
_RESIDENT_BLOCKS = 4  # on a core, which leaves a thread 128 registers


class Depthwise(Region, _registered=False):
    """One convolution, on weights with the channels last. A second output is the first's mean."""

    op_name = "depthwise convolution"


class DepthwiseKernel(RegionKernel, _registered=False):
    """`Depthwise`. On several devices, each takes its share of the images."""

    op_name = "depthwise_kernel"
    implements, title, switch = (
        Depthwise,
        "our kernel for depthwise convolution",
        "depthwise_kernel",
    )

    @classmethod
    def gather(cls, outputs: Variables, site: Site) -> Variables:
        if not any(map(is_depthwise, sorted_ops(outputs))):
            return outputs
        outputs = rewrite(outputs, _with_taps_first)
        readers, live = consumers(outputs), unfolded(outputs, site)
        redirect: dict[SDVariable, SDVariable] = {}
        for op in sorted_ops(outputs):
            if is_depthwise(op) and op.outputs[0] in live:
                redirect |= _gathered(op, readers, redirect)
        return redirected(outputs, redirect)

    @classmethod
    def replacing(cls, op: Depthwise, site: Site) -> Self:
        require_launches(site)
        body, conv = op.body, _convolution(op)
        tiling, (source, weights) = Tiling.of(conv, site), _roles(op)
        others = [x for x in body.inputs if x not in {source, weights}]
        names = {x: f"input{i}" for i, x in enumerate(body.inputs)}
        operands = [
            f"const auto of_{names[x]} = "
            + (f"load<VEC>({names[x]} + channel);" if _size(x) > 1 else f"{names[x]}[0];")
            for x in others
        ]

        def chain(start: SDVariable, end: SDVariable, given: str) -> tuple[list[str], str]:
            (first, *rest), (last,) = formulas([start, *others], [end])
            known: dict[KernelValue, str] = {first: given}
            for value, x in zip(rest, others, strict=True):
                known[value] = f"widen(of_{names[x]}{'.at[e]' * (_size(x) > 1)})"
            return statements([last], known, rounds=False), known[last]

        result = C_TYPES[str(body.outputs[0].dtype)][0]
        before, changed = chain(source, conv.args[0], "given")
        after, finished = chain(conv.outputs[0], body.outputs[0], "total")
        outputs = [result, "Wide"][: len(body.outputs)]
        parameters = pointers("input", [C_TYPES[str(x.dtype)][0] for x in body.inputs])
        code = tiling.source(
            "depthwise.cu",
            result=result,
            given=C_TYPES[str(source.dtype)][1],
            resident=_RESIDENT_BLOCKS,
            is_pooled=len(outputs) > 1,
            parameters=",\n    ".join(parameters + pointers("output", outputs, are_read=False)),
            operands=operands,
            before=[*before, f"return exists ? {changed} : 0;" if before else "return given;"],
            after=[*after, f"return {finished};"],
            weights=names[weights],
            source=names[source],
            pooled=f"output{len(outputs) - 1}",
        )
        blocks = tiling.blocks(tiling.images * tiling.tiles)
        return cls.running(op, code, blocks, THREADS, site)

    def results(self, *arrays: jax.Array) -> list[jax.Array]:
        conv, y = _convolution(self), self.outputs[0]
        tiling, wide = Tiling.of(conv, self.site), at_least_float32(conv.args[0].dtype)
        types = [
            jax.ShapeDtypeStruct((tiling.images, *y.shape[1:]), y.dtype),
            jax.ShapeDtypeStruct((tiling.images, tiling.tiles, tiling.channels), wide),
        ]
        source = _roles(self)[0]
        is_split = [x is source for x in self.body.inputs]
        result, *sums = self.launch_on_shards(arrays, is_split, types[: len(self.outputs)])
        pixels = tiling.out_height * tiling.out_width
        return [result, *(jnp.sum(each, 1) / pixels for each in sums)]


def _with_taps_first(op: DynamicCustomOp) -> Variables | None:
    """Moves the weights' channels last, and back again in a node that the region takes in."""
    if not is_depthwise(op):
        return None
    x, weights = op.args
    with deriving(op.sd, op.name, op.location):
        last = weights.ndim - 1
        restored = Transpose.of(moveaxis(weights, 0, -1), axes=(last, *range(last)))
    return op.rebuilt([x, restored]).outputs


def _gathered(
    conv: DynamicCustomOp, readers: _Readers, taken: Mapping[SDVariable, SDVariable]
) -> dict[SDVariable, SDVariable]:
    (x, weights), (y,) = conv.args, conv.outputs
    ops = {conv, weights.op}
    for _ in range(_LONGEST_CHAIN):
        if x in taken or len(readers[x]) > 1 or (source := _follows(x.op)) is None:
            break
        if x.op and x.op.op_name in ("add", "relu") and _ends_a_product(source):
            break
        ops.add(x.op)
        x = source
    for _ in range(_LONGEST_CHAIN):
        reader, *others = readers[y]
        if others or reader is None or _follows(reader) is not y:
            break
        ops.add(reader)
        y = reader.outputs[0]
    outputs = [y]
    widened = [op.outputs[0] for op in readers[y] if isinstance(op, Cast) and _is_exact(op)]
    for each in (y, *widened) if y.dtype.itemsize <= at_least_float32(x.dtype).itemsize else ():
        for op in readers[each]:
            if isinstance(op, Mean) and op.axes == tuple(range(1, y.ndim - 1)) and not outputs[1:]:
                ops |= {op} if each is y else {op, each.op}
                outputs.append(op.outputs[0])
    return Depthwise.around(set(filter(None, ops)), outputs)


def _follows(op: DynamicCustomOp | None) -> SDVariable | None:
    """The input of an elementwise node whose others are numbers, or have one for each channel."""
    if not isinstance(op, Elementwise) or not is_translatable(op):
        return None
    y = op.outputs[0]
    whole = {x for x in op.args if x.shape == y.shape}
    rest = (x for x in op.args if x not in whole)
    fits = all(_size(x) == 1 or _size(x) == x.shape[-1] for x in rest)
    x = whole.pop() if len(whole) == 1 and fits else None
    return x if x is not None and x.dtype in FLOATS and y.dtype in FLOATS else None


def _ends_a_product(x: SDVariable) -> bool:
    """Whether cuBLAS or cuDNN can still add a bias and a relu as it writes `x`."""
    sources = x.op.args if x.op and x.op.op_name == "add" else [x]
    return any(each.op and is_product(each.op) and not is_depthwise(each.op) for each in sources)


def _is_exact(cast: Cast) -> bool:
    return cast.dtype == at_least_float32(cast.args[0].dtype)


def _convolution(region: Region) -> Conv:
    return next(op for op in region.body.ops if isinstance(op, Conv))


def _roles(region: Region) -> tuple[SDVariable, SDVariable]:
    """The parameters that are the images and the weights."""
    x, weights = _convolution(region).args
    while (source := _follows(x.op)) is not None:
        x = source
    assert weights.op is not None
    return x, weights.op.args[0]


def _size(x: SDVariable) -> int:
    return math.prod(concrete(x.shape))
