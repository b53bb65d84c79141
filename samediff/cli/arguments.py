"""Shapes, inputs and outputs, as they are typed on a command line."""

import itertools
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from samediff.errors import SameDiffError, first_line, suggest
from samediff.graph.types import BFLOAT16, FLOATS, Dim, HostArray, Shape, concrete, is_concrete
from samediff.inference import Binding
from samediff.storage.atomic import replacing

Shapes = dict[str, tuple[int, ...]]

_SHAPE = re.compile(r"\s*(?P<name>[^,]+):\s*\(?(?P<dims>\d+(?:\s*[xX×,]\s*\d+)*)\)?\s*(?:,|$)")


def parse_shapes(texts: Sequence[str] | None) -> Shapes:
    """Reads x:1x3x224x224 or x:1,3,224,224; several may be joined by commas."""
    return dict(_named_shapes(texts))


def parse_shape_sets(
    texts: Sequence[str] | None, declared: Mapping[str, Shape], known: Shapes | None = None
) -> list[Shapes]:
    """The same, where a name that comes again starts another set. There is at least one.

    What a set leaves out follows from the names of its dims, or else is as in the set before.
    """
    sets: list[Shapes] = [{}]
    for name, dims in _named_shapes(texts):
        sets += [{}] * (name in sets[-1])
        sets[-1][name] = dims
    return list(
        itertools.accumulate(sets, lambda a, b: inferred(b, declared, a), initial=known or {})
    )[1:]


def inferred(given: Shapes, declared: Mapping[str, Shape], usual: Shapes) -> Shapes:
    """`given`, and the other inputs' shapes from the dims that they share, or as `usual`."""
    sizes: dict[Dim, int] = {
        dim: size
        for name in given.keys() & declared.keys()
        for dim, size in zip(declared[name], given[name], strict=False)
        if isinstance(dim, str)
    }
    found = dict(usual)
    for name, shape in declared.items():
        if sizes.keys() & {*shape} and len(usual.get(name, shape)) == len(shape):
            dims = tuple(map(sizes.get, shape, usual.get(name, shape)))
            found |= {name: concrete(dims)} if is_concrete(dims) else {}
    return found | given


def _named_shapes(texts: Sequence[str] | None) -> Iterator[tuple[str, tuple[int, ...]]]:
    for text in texts or ():
        position = 0
        while position < len(text):
            if (match := _SHAPE.match(text, position)) is None:
                raise SameDiffError(
                    f"Cannot read the shape {text!r}. Write it as x:1x3x224x224 or x:1,3,224,224."
                )
            yield match["name"].strip("'\" "), tuple(map(int, re.findall(r"\d+", match["dims"])))
            position = match.end()


def parse_padded_dims(texts: Sequence[str] | None) -> dict[str, tuple[int, ...] | None]:
    """Reads batch, or time:32,128 with the sizes to compile; several may be joined by commas."""
    found: dict[str, tuple[int, ...] | None] = {}
    for text in texts or ():
        for part in re.split(r",(?!\s*\d+\s*(?:,|$))", text):
            if ":" in part and not _SHAPE.fullmatch(part):
                raise SameDiffError(f"Cannot read {text!r}. Write --padded-dims batch time:32,128.")
            found |= parse_shapes([part]) if ":" in part else {part.strip(): None}
    return found


def load_inputs(texts: Sequence[str] | None, names: Sequence[str]) -> dict[str, HostArray]:
    """Reads NAME=FILE.npy, a .npz file keyed by name, or one .npy file for the only input."""
    arrays = {}
    for text in texts or ():
        name = max((n for n in names if text.startswith((f"{n}=", f"{n}:"))), key=len, default=None)
        path = text if name is None else text[len(name) + 1 :]
        try:
            loaded: Any = np.load(path, allow_pickle=False)
            loaded = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        except FileNotFoundError:
            raise SameDiffError(
                f"There is no file {path!r}. Write NAME=FILE.npy, with a name from {list(names)}."
            ) from None
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
            reason = "" if "pickle" in str(error) else f" ({first_line(error)})"
            raise SameDiffError(
                f"{path} is not a .npy or .npz file of numbers{reason}. Write it with np.save."
            ) from None
        if isinstance(loaded, dict) and len(loaded) == 1 and (name or "arr_0" in loaded):
            (loaded,) = loaded.values()
        if isinstance(loaded, dict) and name is not None:
            if name not in loaded:
                raise SameDiffError(f"{path} has no array {name!r}. {suggest(name, loaded)}")
            arrays[name] = loaded[name]
        elif isinstance(loaded, dict):
            arrays |= loaded
        elif name is None and len(names) != 1:
            raise SameDiffError(
                f"Say which input {path} is for, as NAME={path}; the inputs are {list(names)}."
            )
        else:
            arrays[name or names[0]] = loaded
    return arrays


def random_input(
    binding: Binding, sizes: Sequence[int] | None, rng: np.random.Generator
) -> HostArray:
    """Normal floats, or zeros and ones for other types, which are valid as ids and masks."""
    if sizes is None and (binding.is_shape_input or -1 in binding.shape):
        raise SameDiffError(
            f"The sizes of the input {binding.name!r} vary. "
            f"Give --shapes {binding.name}:DIMS, or --input."
        )
    try:
        if sizes is not None and binding.is_shape_input:
            return np.array(sizes, binding.dtype).reshape(binding.shape)
        shape = binding.shape if sizes is None else sizes
        data = rng.standard_normal(shape) if binding.dtype in FLOATS else rng.integers(0, 2, shape)
    except (ValueError, OverflowError) as error:
        raise SameDiffError(
            f"The input {binding.name!r} cannot have the sizes {sizes}: {first_line(error)}"
        ) from None
    return np.asarray(data).astype(binding.dtype)


def save_outputs(path: Path, outputs: Mapping[str, HostArray]) -> None:
    """Writes one output to a .npy file, or all of them to a .npz file."""
    # NumPy's files have no bfloat16.
    arrays = {k: v.astype("float32") if v.dtype == BFLOAT16 else v for k, v in outputs.items()}
    if path.suffix not in (".npy", ".npz"):
        raise SameDiffError(f"Outputs are saved to a .npy or .npz file, not to {path.name}.")
    if path.suffix == ".npy" and len(arrays) > 1:
        raise SameDiffError(f"A .npy file holds one array, not {len(arrays)}. Save to a .npz file.")
    try:
        with replacing(path) as draft, draft.open("wb") as file:
            if path.suffix == ".npy":
                np.save(file, next(iter(arrays.values())))
                return
            with zipfile.ZipFile(file, "w") as archive:  # np.savez keeps some names for itself
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
    except OSError as error:
        raise SameDiffError(f"Cannot write {path}: {error.strerror or error}.") from None
