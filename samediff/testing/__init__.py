"""Checks for graphs and for ops of your own."""

from samediff.testing.gradients import check_gradients

__all__ = ["check_gradients"]
