"""What a call of `fit` measured."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class History:
    """One entry for each epoch that a call of `fit` finished.

    Attributes:
        loss: The mean training loss per example, without L1 and L2 penalties.
        validation: The same for the validation data, under "loss", and each metric by its name.
    """

    loss: list[float] = field(default_factory=list)
    validation: dict[str, list[Any]] = field(default_factory=dict)
