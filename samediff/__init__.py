"""Symbolic graphs in the style of SameDiff, differentiated to any order and compiled by XLA."""

from samediff.compiler import CompilerOptions
from samediff.errors import SameDiffError
from samediff.graph import DynamicCustomOp, SDVariable, VariableType
from samediff.samediff import SameDiff
from samediff.training import History, TrainingConfig
from samediff.version import __version__

__all__ = [
    "CompilerOptions",
    "DynamicCustomOp",
    "History",
    "SDVariable",
    "SameDiff",
    "SameDiffError",
    "TrainingConfig",
    "VariableType",
    "__version__",
]
