"""Rewrites trtexec's flags as ours, before a line is parsed."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from samediff.cli.arguments import note
from samediff.cli.trtexec import FLAGS, WITH_VALUES, NoEffect, Ours, Refused
from samediff.errors import SameDiffError

_COMMANDS = ("bench", "run", "build", "inspect")
_CONFLICTS = {
    ("--int8", "--fp8"): "a graph is quantised in one scheme",
    ("--int8", "--int4"): "a graph is quantised in one scheme",
    ("--fp8", "--int4"): "a graph is quantised in one scheme",
    ("--stronglyTyped", "--fp16"): "one keeps the model's types, and one changes them",
    ("--stronglyTyped", "--bf16"): "one keeps the model's types, and one changes them",
    ("--stronglyTyped", "--best"): "one keeps the model's types, and one changes them",
}


class Line(NamedTuple):
    """Our arguments, the flags that were trtexec's, and whether the line had no command."""

    arguments: list[str]
    flags: frozenset[str] = frozenset()
    is_pasted: bool = False


class _Flag(NamedTuple):
    name: str
    value: str | None


def translate(arguments: Sequence[str]) -> Line:
    """The line in our words. With no command, it gets the one that does what trtexec would."""
    words = list(arguments)
    if words and re.search(r"(^|[/\\])trtexec(\.exe)?$", words[0]):
        del words[0]
    command = words.pop(0) if words and words[0] in _COMMANDS else None
    if command is None and not (words and words[0].startswith("--")):
        return Line(words)
    parts = list(_split(words))
    given = {part.name: part.value for part in parts if isinstance(part, _Flag)}
    if command is None and not given:
        return Line(words)
    is_pasted, command = command is None, command or _command_for(given)
    _check(parts, given)
    outranked, found = _outranked(given), []
    for part in parts:
        if isinstance(part, str):
            found.append(part)
        elif part.name in outranked:
            note(f"{part.name} has no effect: {outranked[part.name]}.")
        else:
            found += _ours(part, command, is_pasted)
    if "--best" in given and not given.keys() & {"--int8", "--fp8", "--int4"}:
        if any(word.startswith("--cal") for word in found):
            found.insert(0, "--quantize=int8")
        else:
            note("--best is float16 here. For int8 as well, give --calibration FILE.npz.")
    model = given.get("--loadEngine") or given.get("--onnx")
    if is_pasted and not model:
        raise SameDiffError("Start with a command, or name the model with --onnx= or --loadEngine=")
    return Line([command, *filter(None, [model]), *found], frozenset(given), is_pasted)


def _split(words: Sequence[str]) -> Iterator[str | _Flag]:
    """trtexec's flags with their values, and the other words as they are."""
    rest = list(words)
    while rest and rest[0] != "--":
        word = rest.pop(0)
        name, equals, value = word.partition("=")
        following = rest[0] if rest and not rest[0].startswith("--") else None
        typed = value if equals else following
        # Our --threads has a number, and --batch NAME is short for --batch-dim.
        is_ours = (name == "--threads" and typed is not None) or (
            name == "--batch" and not (typed or "").isdecimal()
        )
        if name not in FLAGS or is_ours:
            yield word
        elif name not in WITH_VALUES:
            if equals:
                raise SameDiffError(f"{name} takes no value. Give it alone, or leave it out")
            yield _Flag(name, None)
        elif not typed:
            raise SameDiffError(f"{name} needs a value, as {name}=VALUE")
        else:
            yield _Flag(name, value if equals else rest.pop(0))
    yield from rest


def _command_for(given: dict[str, str | None]) -> str:
    if not given.keys() & {"--skipInference", "--buildOnly"}:
        return "bench"
    return "build" if "--saveEngine" in given else "inspect"  # which builds, and writes no file


def _check(parts: Sequence[str | _Flag], given: dict[str, str | None]) -> None:
    for (one, other), why in _CONFLICTS.items():
        if one in given and other in given:
            raise SameDiffError(f"Give {one} or {other}, not both: {why}")
    typed = {part.partition("=")[0] for part in parts if isinstance(part, str)}
    for name in given:
        flags = meaning.flags.values() if isinstance(meaning := FLAGS[name], Ours) else ()
        for ours in typed & {flag.partition("=")[0] for flag in flags if "=" in flag}:
            raise SameDiffError(f"Give {name} or {ours}, not both: they set the same thing")
    names = [part.name for part in parts if isinstance(part, _Flag)]
    for name in ("--minShapes", "--optShapes", "--maxShapes"):
        if names.count(name) > 1:
            raise SameDiffError(
                f"{name} comes twice, but a command builds one profile. Join the inputs' shapes "
                "with commas; for several profiles, call build_engine in Python"
            )


def _outranked(given: dict[str, str | None]) -> dict[str, str]:
    """Where trtexec allows both of two flags, the one that gives way, and why."""
    found = {}
    if "--bf16" in given and given.keys() & {"--fp16", "--best"}:
        found["--bf16"] = "an engine has one precision, and this one's is float16"
    if "--onnx" in given and "--loadEngine" in given:
        found["--onnx"] = "--loadEngine names the model"
    return found


def _ours(flag: _Flag, command: str, is_pasted: bool) -> list[str]:
    (name, value), meaning = flag, FLAGS[flag.name]
    if isinstance(meaning, Refused):
        if meaning.unless is None or not re.fullmatch(meaning.unless, value or ""):
            typed = name if value is None else f"{name}={value}"
            raise SameDiffError(f"{typed} is not supported: {meaning.why}")
        meaning = NoEffect(meaning.why.partition(". ")[0])
    if isinstance(meaning, NoEffect):
        note(f"{name} has no effect: {meaning.why}.")
        return []
    if command not in meaning.flags:
        if is_pasted:
            note(f"{name} has no effect: nothing is run.")
            return []
        other, ours = next(iter(meaning.flags.items()))
        raise SameDiffError(
            f"{name} does not apply to `{command}`. Use `{f'samediff {other} {ours}'.strip()}`"
        )
    if not (ours := meaning.flags[command]):
        return []
    if name == "--loadInputs" and value:
        # A name that has a colon is in quotes.
        return [f"{ours}=" + re.sub(r"^'(.*)':", r"\1=", each) for each in value.split(",")]
    return [ours if value is None else f"{ours}={value}"]
