"""What an importer says when it cannot go on."""

import contextlib
from collections.abc import Iterable, Iterator

from samediff.errors import SameDiffError, first_line

Gap = tuple[str, str]  # what is missing, and where the model needs it


def refuse_gaps(gaps: Iterable[Gap], advice: str) -> None:
    """Raises one error that lists them all, if there are any."""
    places: dict[str, list[str]] = {}
    for what, where in gaps:
        places.setdefault(what, []).append(where)
    if places:
        lines = [
            f"  {what}: {first}" + (f" and {len(others)} more" if others else "")
            for what, (first, *others) in places.items()
        ]
        title = "The model uses what samediff does not support:"
        raise SameDiffError("\n".join([title, *lines, advice]))


@contextlib.contextmanager
def importing(op_type: str, name: str) -> Iterator[None]:
    """A block that builds one node. Whatever fails in it names the node."""

    def failure(reason: str) -> str:
        ending = "" if reason.endswith((".", "?")) else "."
        return f"Cannot import the {op_type} node {name!r}: {reason}{ending}"

    try:
        yield
    except SameDiffError as error:
        error.args = (failure(str(error)),)
        raise
    except Exception as error:
        raise SameDiffError(failure(f"{type(error).__name__}: {first_line(error)}")) from error
