"""Graph passes: functions from outputs to outputs with the same values."""

from collections.abc import Collection, Iterable

from samediff.compiler.passes.batch_norm import fold_batch_norm
from samediff.compiler.passes.cleanup import drop_gradient_control, prune
from samediff.compiler.passes.constants import fold_constants
from samediff.compiler.passes.layout import channels_last
from samediff.compiler.specialise import simplify
from samediff.errors import SameDiffError
from samediff.graph.rewrite import Pass, Variables, everywhere, merge_duplicates, same_variables
from samediff.graph.types import may_equal

PASSES: dict[str, Pass] = {
    "drop_gradient_control": drop_gradient_control,
    "prune": prune,
    "merge_duplicates": everywhere(merge_duplicates),
    "fold_batch_norm": everywhere(fold_batch_norm),
    "channels_last": everywhere(channels_last),
    "fold_constants": fold_constants,
}

# Training runs these before it differentiates, so that the backward pass gains from them too.
BEFORE_GRADIENTS = ("merge_duplicates", "channels_last")


def optimise(
    outputs: Variables, disabled: Collection[str] = (), passes: Iterable[str] = PASSES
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
