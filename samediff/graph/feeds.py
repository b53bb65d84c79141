"""Reads what users feed to placeholders."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from samediff.errors import SameDiffError, suggest
from samediff.graph.data import AnyArray, as_array, can_be_fed
from samediff.graph.types import may_equal
from samediff.graph.variable import Feeds, SDVariable, VariableType

if TYPE_CHECKING:
    from samediff.graph.graph import Graph


def columns_of(data: Any) -> Any:
    """A data frame as a dict of its columns; anything else as it is."""
    is_frame = hasattr(data, "columns") and hasattr(data, "to_numpy")
    return {name: data[name] for name in data.columns} if is_frame else data


def by_placeholder(sd: "Graph", feeds: Feeds | None) -> dict[SDVariable, Any]:
    """`feeds`, whether keyed by name or by variable, keyed by placeholder."""
    feeds = columns_of(feeds)
    if feeds is not None and not isinstance(feeds, Mapping):
        raise SameDiffError(
            f"Feeds are a dict from placeholder to data, but got a {type(feeds).__name__}."
        )
    found = {}
    for key, data in (feeds or {}).items():
        if isinstance(key, str) and key not in sd:
            names = [each.name for each in sd.variables(VariableType.PLACEHOLDER)]
            raise SameDiffError(f"No placeholder is named {key!r}. {suggest(key, names)}")
        variable = sd[key]
        if variable.kind is not VariableType.PLACEHOLDER:
            raise SameDiffError(
                f"{variable.name!r} is of kind {variable.kind.name}; only placeholders are fed. "
                "To change a variable, assign to its value."
            )
        if variable in found:
            raise SameDiffError(f"{variable.name!r} is fed twice, by name and by variable.")
        found[variable] = data
    return found


def read_feeds(
    sd: "Graph", placeholders: Sequence[SDVariable], feeds: Feeds | None
) -> list[AnyArray]:
    """One array per placeholder, of its dtype. Shapes are left to `check_shapes`."""
    if type(feeds) is dict and len(feeds) == len(placeholders):
        given: list[Any] = [feeds.get(placeholder._name) for placeholder in placeholders]
    else:
        given = [None]
    if any(data is None for data in given):
        found = by_placeholder(sd, feeds)
        if missing := [str(each) for each in placeholders if found.get(each) is None]:
            raise SameDiffError(
                f"The outputs need a feed for {', '.join(missing)}. Add it to the feeds."
            )
        given = [found[placeholder] for placeholder in placeholders]
    return [
        data if can_be_fed(data, x.dtype) else as_array(data, x.dtype, f"The feed for {x.name!r}")
        for x, data in zip(placeholders, given, strict=True)
    ]


def check_shapes(shapes: Mapping[SDVariable, tuple[int, ...]]) -> None:
    """Raises unless each shape fits its placeholder, and dims of one name agree."""
    named: dict[str, tuple[int, str]] = {}
    for placeholder, shape in shapes.items():
        if not may_equal(placeholder.shape, shape):
            raise SameDiffError(
                f"The placeholder {placeholder.name!r} has shape {placeholder.shape}, but its feed "
                f"has shape {shape}. Reshape the feed, or declare the dims that vary as None."
            )
        for dim, size in zip(placeholder.shape, shape, strict=True):
            if isinstance(dim, str):
                first, source = named.setdefault(dim, (size, placeholder.name))
                if first != size:
                    raise SameDiffError(
                        f"The dim {dim!r} is {first} in the feed for {source!r}, but {size} "
                        f"in that for {placeholder.name!r}. Dims of the same name must agree."
                    )
