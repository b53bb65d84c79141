"""Graph passes: functions from outputs to outputs with the same values."""

import functools
import math
from collections.abc import Collection, Iterable

from samediff.compiler.passes.attention import fuse_attention
from samediff.compiler.passes.batch_norm import fold_batch_norm
from samediff.compiler.passes.cleanup import drop_gradient_control, prune
from samediff.compiler.passes.constants import fold_constants
from samediff.compiler.passes.gelu import fuse_gelu
from samediff.compiler.passes.kernels import gpu_kernels
from samediff.compiler.passes.layout import channels_last, kernels_last
from samediff.compiler.passes.loops import defer_sums, hoist_from_loops, sink_from_loops
from samediff.compiler.passes.norms import fuse_norms
from samediff.compiler.passes.pointwise import pointwise_products
from samediff.compiler.passes.pooling import gather_pool_gradients, pool_early
from samediff.compiler.passes.products import merge_products
from samediff.compiler.passes.short_attention import short_attention
from samediff.compiler.passes.strides import fold_strides
from samediff.compiler.passes.sums import split_column_sums
from samediff.compiler.passes.unrolling import unroll_loops
from samediff.compiler.specialise import simplify
from samediff.errors import SameDiffError
from samediff.graph.rewrite import Pass, Variables, everywhere, merge_duplicates, same_variables
from samediff.graph.types import may_equal

CLEANUP: dict[str, Pass] = {
    "drop_gradient_control": drop_gradient_control,
    "prune": prune,
    "merge_duplicates": everywhere(merge_duplicates),
}
_FUSIONS: dict[str, Pass] = {
    "fuse_gelu": everywhere(fuse_gelu),
    "fuse_norms": everywhere(fuse_norms),
    "fuse_attention": everywhere(fuse_attention),
    "fold_batch_norm": everywhere(fold_batch_norm),
}
_LAYOUT: dict[str, Pass] = {
    "merge_products": merge_products,
    "channels_last": everywhere(channels_last),
}
_FOR_TRAINING: dict[str, Pass] = {
    # The backward pass gains from one product in place of several, whatever their size.
    "merge_large_products": functools.partial(merge_products, most_rows=math.inf),
}
_SCHEDULE: dict[str, Pass] = {
    "defer_sums": everywhere(defer_sums),
    "sink_from_loops": everywhere(sink_from_loops),
    "hoist_from_loops": everywhere(hoist_from_loops),
    "prune_loops": prune,
    "unroll_loops": everywhere(unroll_loops),
    "pool_early": everywhere(pool_early),
    "gather_pool_gradients": everywhere(gather_pool_gradients),
    "fold_strides": everywhere(fold_strides),
    "pointwise_products": everywhere(pointwise_products),
    "split_column_sums": split_column_sums,
    "gpu_kernels": everywhere(gpu_kernels),
    "kernels_last": everywhere(kernels_last),
    "fold_constants": fold_constants,
}
FOR_SERVING: dict[str, Pass] = {"short_attention": short_attention}
PASSES = CLEANUP | _FUSIONS | _LAYOUT | _FOR_TRAINING | _SCHEDULE | FOR_SERVING

# These need no shapes and suit any device, so an engine's file holds their result.
PORTABLE = (*CLEANUP, *_FUSIONS)
# These keep gradients too. Training runs them first, so that the backward pass gains as well.
BEFORE_GRADIENTS = ("merge_duplicates", *_FUSIONS, *_LAYOUT, *_FOR_TRAINING, "fold_strides")
# A change of precision comes between the two halves: its casts would hide patterns from the
# first, and the second chooses by dtype.
BEFORE_PRECISION = (*PORTABLE, *_LAYOUT)
AFTER_PRECISION = ("merge_duplicates", *_SCHEDULE)


def optimise(
    outputs: Variables,
    disabled: Collection[str] = (),
    passes: Iterable[str] = BEFORE_PRECISION + AFTER_PRECISION,
) -> Variables:
    """`outputs` after each pass in turn."""
    for name in passes:
        if name in disabled:
            continue
        result = PASSES[name](outputs)
        for old, new in zip(outputs, result, strict=True):
            if old.dtype != new.dtype or not may_equal(old.shape, new.shape):
                raise SameDiffError(
                    f"The pass {name!r} turned {old} into {new}, which is a bug in samediff. "
                    f"Until it is mended, use CompilerOptions(disabled_passes=[{name!r}])."
                )
        outputs = outputs if same_variables(outputs, result) else simplify(result)
    return outputs
