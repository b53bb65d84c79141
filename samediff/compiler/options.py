"""What users can tell the compiler."""

from collections.abc import Collection
from dataclasses import dataclass

from samediff.compiler.kernels import KERNELS, trials
from samediff.compiler.passes.table import PASSES
from samediff.errors import choice
from samediff.graph.types import as_int

PASS_NAMES = (*PASSES, *dict.fromkeys(kernel.switch for kernel in KERNELS), trials.SWITCH)


@dataclass(frozen=True)
class CompilerOptions:
    """How a graph is compiled; assign one to `sd.compiler_options`.

    Attributes:
        tf32: Whether float32 products on a GPU may use TF32, with a relative error near 3e-4.
        disabled_passes: The names of the graph passes to skip, and of the kernels not to use.
            With "time_kernels" among them, kernels are chosen by rule alone.
        tune_xla: Whether to ask XLA for CUDA graphs on a GPU.
        cache_size: How many executables to keep. The one unused for longest goes first.
    """

    tf32: bool = True
    disabled_passes: Collection[str] = frozenset()
    tune_xla: bool = True
    cache_size: int = 64

    def __post_init__(self) -> None:
        given = self.disabled_passes
        names = frozenset(
            choice("pass", name, PASS_NAMES)
            for name in ([given] if isinstance(given, str) else given)
        )
        object.__setattr__(self, "disabled_passes", names)
        as_int(self.cache_size, "cache_size", 1)
