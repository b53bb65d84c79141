"""Checks for graphs and for ops of your own. `check_op` needs the extra `testing`."""

from samediff.testing.arguments import RandomArray
from samediff.testing.gradients import check_gradients
from samediff.testing.properties import check_op

__all__ = ["RandomArray", "check_gradients", "check_op"]
