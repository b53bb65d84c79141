"""TensorFlow's windows and layouts as ours. The compiler cancels the transposes again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from samediff.errors import SameDiffError
from samediff.graph import SDVariable
from samediff.ops import array

V = SDVariable


def has_channels_last(data_format: str) -> bool:
    """Raises for a layout that has them neither first nor last."""
    if data_format not in ("NHWC", "NDHWC", "NCHW", "NCDHW"):
        raise SameDiffError(
            f"data_format={data_format!r} is not supported. Export it channels last"
        )
    return data_format.endswith("C")


class Layout(NamedTuple):
    """Where a node's input has its channels."""

    is_last: bool

    @classmethod
    def of(cls, data_format: str) -> "Layout":
        """From a node's attribute."""
        return cls(has_channels_last(data_format))

    def ours(self, x: V) -> V:
        """With the channels first."""
        return array.moveaxis(x, -1, 1) if self.is_last else x

    def theirs(self, y: V) -> V:
        """Undoes `ours`."""
        return array.moveaxis(y, 1, -1) if self.is_last else y

    def spatial(self, entries: Sequence[Any], what: str = "", others: Any = 1) -> list[Any]:
        """Of an entry for each axis, those of the spatial ones. With a `what`, checks the rest."""
        if what and any(entries[axis] != others for axis in (0, -1 if self.is_last else 1)):
            raise SameDiffError(f"{what} along the batch or the channels is not supported")
        return list(entries[1:-1] if self.is_last else entries[2:])

    def padding(self, padding: str, explicit: Sequence[int] = ()) -> dict[str, Any]:
        """The arguments of our windowed ops."""
        if padding == "EXPLICIT":
            pairs = list(zip(explicit[::2], explicit[1::2], strict=True))
            return {"padding": self.spatial(pairs, "padding", (0, 0))}
        if padding not in ("SAME", "VALID"):
            raise SameDiffError(f"padding={padding!r} is not supported")
        return {"padding_mode": "same_upper"} if padding == "SAME" else {}
