"""How to train."""

from dataclasses import dataclass
from typing import Any

from samediff.errors import SameDiffError


@dataclass(frozen=True)
class TrainingConfig:
    """The settings of training.

    Attributes:
        optimizer: An optax optimiser, such as `optax.adam(1e-3)`.
    """

    optimizer: Any

    def __post_init__(self) -> None:
        if not hasattr(self.optimizer, "init") or not hasattr(self.optimizer, "update"):
            raise SameDiffError(
                f"Expected an optax optimiser, like optax.adam(1e-3), but got {self.optimizer!r}."
            )
