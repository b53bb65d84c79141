"""Answers to "why is this gradient zero?" and "where did this NaN come from?"."""

from samediff.diagnostics.blockers import GradientReport
from samediff.diagnostics.non_finite import NonFinite

__all__ = ["GradientReport", "NonFinite"]
