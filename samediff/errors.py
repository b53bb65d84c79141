"""The library's exception, and helpers that make its messages useful."""

import difflib
from collections.abc import Collection, Iterable

# Other libraries' names, for which the nearest spelling would be a different thing.
_OUR_WORDS = {"silu": "swish", "val_loss": "validation/loss", "val_accuracy": "validation/accuracy"}


class SameDiffError(Exception):
    """Every error that the library raises on purpose. The message names the cause."""


def suggest(name: str, options: Iterable[str]) -> str:
    """A sentence that offers the options nearest to a mistyped name."""
    options = list(options)
    longer = [each for each in options if each.startswith(f"{name}_")]
    if _OUR_WORDS.get(name) in options:
        return f"Did you mean {_OUR_WORDS[name]!r}?"
    if 0 < len(longer) <= 3:
        return f"Did you mean {' or '.join(map(repr, longer))}?"
    if nearest := difflib.get_close_matches(name, options, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not options:
        return "There are none yet."
    return f"Choose from {', '.join(map(repr, options[:12]))}{', ...' * (len(options) > 12)}."


def choice(what: str, value: object, options: Collection[str]) -> str:
    """`value` in lower case, if it is one of `options`."""
    if isinstance(value, str) and value.lower() in options:
        return value.lower()
    raise SameDiffError(f"Unknown {what} {value!r}. {suggest(str(value).lower(), options)}")


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
