"""What a call of `fit` measured."""

from dataclasses import dataclass, field


@dataclass
class History:
    """`loss` holds each epoch's mean loss per example."""

    loss: list[float] = field(default_factory=list)
