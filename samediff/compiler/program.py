"""Fixes what a program leaves open: training or inference, the shapes, and the fed sizes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from samediff.compiler.data_sizes import has_data_sizes, unfed, with_data_sizes
from samediff.errors import SameDiffError
from samediff.graph import DynamicCustomOp, SDVariable, VariableType, literal
from samediff.graph.body import merge_siblings_everywhere
from samediff.graph.context import deriving
from samediff.graph.feeds import check_shapes
from samediff.graph.rewrite import Variables, rewrite, rewrite_everywhere, same_variables
from samediff.graph.traversal import leaves, shape_deciders
from samediff.graph.types import Shape
from samediff.ops.array.ranks import as_result
from samediff.ops.array.sizes import sized_by_needed_inputs
from samediff.ops.training_mode import IsTraining

# A constant up to this size is written into the program; a larger one is passed as an argument.
LARGEST_INLINE_CONSTANT = 256


def simplify(outputs: Variables) -> Variables:
    """Applies the ops' own simplifications until none is left."""
    while not same_variables(
        outputs, simpler := rewrite_everywhere(outputs, lambda op: op.simplify())
    ):
        outputs = simpler
    return outputs


@dataclass(frozen=True)
class Program:
    """Outputs on leaves of their own. `sources` maps each to the graph's leaf it stands for."""

    outputs: Variables
    sources: dict[SDVariable, SDVariable]

    @classmethod
    def of(cls, outputs: Variables, training: bool) -> Self:
        """The computation of `outputs` in one mode, for any shapes."""
        sources, stand_ins = {}, {}
        for leaf in leaves(outputs):
            if leaf._inner:
                raise SameDiffError(
                    f"A value from inside the loop or vmap at {leaf.location} is used outside it. "
                    "Return it from the function, or bring it out with loop.add_loop_output."
                )
            if (
                leaf.kind is VariableType.CONSTANT
                and leaf._stored().size <= LARGEST_INLINE_CONSTANT
            ):
                with deriving(leaf.sd, leaf.name, leaf.location):
                    stand_ins[leaf] = literal(leaf._stored())
            else:
                stand_ins[leaf] = stand_in(leaf, leaf.shape)
                sources[stand_ins[leaf]] = leaf

        def set_mode(op: DynamicCustomOp) -> Variables | None:
            return [literal(op.value_in(training))] if isinstance(op, IsTraining) else None

        merged = merge_siblings_everywhere(outputs)
        in_mode = simplify(rewrite_everywhere(rewrite(merged, replace=stand_ins), set_mode))
        return cls(sized_by_needed_inputs(in_mode), sources)

    def with_outputs(self, outputs: Variables) -> Self:
        """Another computation on the same leaves."""
        return replace(self, outputs=outputs)

    def leaves(self) -> dict[SDVariable, SDVariable]:
        """The leaves that the outputs need, each with its source."""
        return {leaf: self.sources.get(leaf, leaf) for leaf in leaves(self.outputs)}


class Described(NamedTuple):
    """Stands for a feed of which only the shape matters. A name in it is a dim that is padded."""

    shape: Shape


class Signature:
    """The placeholders that a program needs, and what about their feeds decides its executable."""

    def __init__(
        self,
        program: Program,
        placeholders: Variables | None = None,
        is_data: Callable[[SDVariable], bool] = lambda x: False,
    ) -> None:
        """`placeholders` fixes their order, and may hold some that are not needed.

        A size that follows from one that `is_data` is read in each run, and costs no compile.
        """
        data = [
            leaf
            for leaf, x in program.sources.items()
            if x.kind is VariableType.PLACEHOLDER and is_data(x)
        ]
        marked = with_data_sizes(
            list(map(as_result, program.outputs)), [*unfed(program.sources), *data]
        )
        self.program = program = program.with_outputs(marked)
        self.has_data_sizes = has_data_sizes(marked)
        fed = {
            x: leaf for leaf, x in program.leaves().items() if x.kind is VariableType.PLACEHOLDER
        }
        needed = [x for x in fed if x is not x.sd._entropy]
        self.placeholders = needed if placeholders is None else list(placeholders)
        self.leaves = [fed.get(x, x) for x in self.placeholders]
        deciders = shape_deciders(program.outputs)
        # The positions of the placeholders whose values decide shapes.
        self.static = [i for i, leaf in enumerate(self.leaves) if leaf in deciders]

    def key(self, arrays: Sequence[Any]) -> Hashable:
        """Equal for feeds that one executable can serve."""
        shapes = tuple([array.shape for array in arrays])
        return (
            (shapes, *(np.asarray(arrays[i]).tobytes() for i in self.static))
            if self.static
            else shapes
        )

    def check(self, arrays: Sequence[Any]) -> None:
        """Raises unless feeds like these fit the placeholders."""
        pairs = zip(self.placeholders, arrays, strict=True)
        check_shapes({x: tuple(array.shape) for x, array in pairs})

    def specialise(self, arrays: Sequence[Any]) -> Program:
        """The program for feeds like these. Only the static ones need to be more than a `shape`."""
        self.check(arrays)
        sources, stand_ins = dict(self.program.sources), {}
        for i, (leaf, array) in enumerate(zip(self.leaves, arrays, strict=True)):
            if i in self.static:
                with deriving(leaf.sd, leaf.name, leaf.location):
                    stand_ins[leaf] = literal(array)
            elif leaf.shape != array.shape:
                stand_ins[leaf] = stand_in(leaf, tuple(array.shape))
                sources[stand_ins[leaf]] = self.placeholders[i]
        return Program(simplify(rewrite(self.program.outputs, replace=stand_ins)), sources)


def stand_in(leaf: SDVariable, shape: Shape) -> SDVariable:
    """A new leaf like `leaf`, so that later changes to the graph do not reach the program."""
    new = SDVariable(leaf.sd, leaf.name, leaf.kind, leaf.dtype, shape, leaf.location)
    if leaf.kind is VariableType.CONSTANT:
        new._array = leaf._array
    return new
