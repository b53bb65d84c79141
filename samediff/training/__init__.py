"""Training: a compiled step, the loop around it, and the listeners and metrics that watch it."""

from samediff.training.config import TrainingConfig
from samediff.training.history import History
from samediff.training.listener import Listener, Progress
from samediff.training.listeners import Checkpoints, EarlyStopping, ProgressBar, TensorBoard
from samediff.training.metrics import (
    F1,
    R2,
    Accuracy,
    ConfusionMatrix,
    MeanAbsoluteError,
    MeanSquaredError,
    Metric,
    Precision,
    Recall,
    RocAuc,
    RootMeanSquaredError,
)

__all__ = [
    "F1",
    "R2",
    "Accuracy",
    "Checkpoints",
    "ConfusionMatrix",
    "EarlyStopping",
    "History",
    "Listener",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "Metric",
    "Precision",
    "Progress",
    "ProgressBar",
    "Recall",
    "RocAuc",
    "RootMeanSquaredError",
    "TensorBoard",
    "TrainingConfig",
]
