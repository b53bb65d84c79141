"""Training: one compiled step, and the loop around it."""

from samediff.training.config import TrainingConfig
from samediff.training.history import History

__all__ = ["History", "TrainingConfig"]
