"""Opens a saved graph, an ONNX file or an engine file as an engine."""

import argparse
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from samediff.cli.arguments import (
    Shapes,
    inferred,
    load_inputs,
    parse_padded_dims,
    parse_shape_sets,
    parse_shapes,
    random_input,
)
from samediff.errors import SameDiffError, suggest
from samediff.graph import SDVariable, VariableType
from samediff.graph.names import GENERATED
from samediff.graph.traversal import sorted_variables, unread
from samediff.graph.types import HostArray
from samediff.inference import Engine
from samediff.inference.plan import PRECISIONS
from samediff.inference.profiles import at_bound
from samediff.quantization.editing import SCHEMES
from samediff.samediff import SameDiff
from samediff.storage.container import file_kind

_BUILD_OPTIONS = (
    "outputs",
    "precision",
    "min_shapes",
    "max_shapes",
    "batch_dim",
    "padded_dims",
    "merge_requests",
    "no_tf32",
    "refittable",
    "quantize",
    "calibration",
)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """The file, and how to build an engine from it."""
    parser.add_argument("model", help="a saved graph, an .onnx file or an engine file")
    parser.add_argument(
        "--shapes",
        nargs="+",
        action="extend",
        metavar="NAME:DIMS",
        help="as x:1x3x224x224 or x:1,3,224,224; repeat it for more sets of shapes",
    )
    group = parser.add_argument_group("building from a graph or an ONNX file")
    group.add_argument(
        "--outputs",
        nargs="+",
        metavar="NAME",
        help="by default the model's outputs, or its predictions",
    )
    group.add_argument("--precision", choices=PRECISIONS, help="by default float32")
    for bound in ("min", "max"):
        group.add_argument(
            f"--{bound}-shapes",
            nargs="+",
            action="extend",
            metavar="NAME:DIMS",
            help="by default, --shapes",
        )
    group.add_argument(
        "--batch-dim", metavar="NAME", help="compile a few sizes of this dim, and pad requests"
    )
    group.add_argument(
        "--padded-dims",
        nargs="+",
        action="extend",
        metavar="NAME[:SIZES]",
        help="the same for several dims, as batch time:32,128",
    )
    group.add_argument(
        "--merge-requests", action="store_true", help="run waiting requests as one batch"
    )
    group.add_argument(
        "--quantize", choices=SCHEMES, help="round the products, as sd.quantize does"
    )
    group.add_argument(
        "--calibration", metavar="FILE", help="a .npz file of inputs, for int8 and float8"
    )
    group.add_argument("--no-tf32", action="store_true", help="keep float32 products exact")
    group.add_argument("--refittable", action="store_true", help="let Engine.refit swap weights")


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    """Where the inputs come from."""
    parser.add_argument(
        "--input",
        nargs="+",
        action="extend",
        metavar="[NAME=]FILE",
        help=".npy or .npz files; other inputs are random",
    )
    parser.add_argument("--profile", type=int, default=0, help="the engine's optimisation profile")
    parser.add_argument("--seed", type=int, default=0, help="for random inputs")


def is_engine_file(path: str) -> bool:
    """Whether `path` holds an engine, not a graph or an ONNX model."""
    return Path(path).suffix.lower() != ".onnx" and file_kind(path) == "engine"


def open_graph(options: argparse.Namespace) -> tuple[SameDiff, list[SDVariable]]:
    """The graph in the file, and the outputs to serve."""
    if Path(options.model).suffix.lower() == ".onnx":
        from samediff.onnx import import_model

        outputs = list(import_model(sd := SameDiff(), options.model))
    else:
        outputs = _predictions(sd := SameDiff.load(options.model))
    if options.outputs:
        outputs = [
            sd[name]
            for text in options.outputs
            for name in ([text] if text in sd else text.split(","))
        ]
    return sd, outputs


def _predictions(sd: SameDiff) -> list[SDVariable]:
    """The last values that the user named, losses apart; with no loss, also what nothing reads."""
    losses, computed = set(sd.loss_variables), sd.variables(VariableType.ARRAY)
    named = [v for v in computed if GENERATED not in v.name and v not in losses]
    behind = set(sorted_variables(arg for v in named if v.op for arg in v.op.args))
    last = [v for v in named if v not in behind]
    return last if last and losses else list(dict.fromkeys([*last, *unread(computed)]))


def open_engine(options: argparse.Namespace) -> Engine:
    """The engine in the file, or one built from it."""
    if is_engine_file(options.model):
        if given := [
            f"--{name.replace('_', '-')}" for name in _BUILD_OPTIONS if getattr(options, name)
        ]:
            raise SameDiffError(
                f"{options.model} is built already, so {given[0]} cannot apply. "
                "Build from the graph again."
            )
        return Engine.load(options.model)
    sd, outputs = open_graph(options)
    declared = {x.name: x.shape for x in sd.variables(VariableType.PLACEHOLDER)}
    if options.quantize:
        data = load_inputs([options.calibration], list(declared)) if options.calibration else None
        print(sd.quantize(options.quantize, data, outputs), file=sys.stderr)
        outputs = [sd[y.name] for y in outputs]
    elif options.calibration:
        raise SameDiffError("--calibration serves --quantize. Give a scheme, or leave it out.")
    sets, profiles = parse_shape_sets(options.shapes, declared), None
    least, most = map(parse_shapes, (options.min_shapes, options.max_shapes))
    if least or most or (sets[-1] and not getattr(options, "input", None)):
        sets = [inferred(least | most, declared, {}) | each for each in sets]
        least, most = (
            inferred(given, declared, _extremes(sets, pick))
            for given, pick in ((least, min), (most, max))
        )
        profiles = [{name: (least[name], dims, most[name]) for name, dims in sets[-1].items()}]
    return sd.build_engine(
        outputs,
        profiles,
        options.precision or "float32",
        tf32=not options.no_tf32,
        shapes=sets[:-1] if profiles else (),
        batch_dim=options.batch_dim,
        refittable=options.refittable,
        padded_dims=parse_padded_dims(options.padded_dims),
        merge_requests=options.merge_requests,
    )


def _extremes(sets: Sequence[Shapes], pick: Callable[[Iterable[int]], int]) -> Shapes:
    return {
        name: tuple(map(pick, zip(*(each[name] for each in sets if name in each), strict=False)))
        for name in sets[-1]
    }


def shape_sets(engine: Engine, options: argparse.Namespace, given: Shapes) -> list[Shapes]:
    """Each set of `--shapes`. The rest follows from them and from those `given`, or is as usual."""
    plan = engine._plan
    declared = {
        x.name: x.shape for x in plan.inputs.placeholders if x.name not in plan.inputs.shape_inputs
    }
    usual = at_bound(engine.profiles[plan.profile_index(getattr(options, "profile", 0))], "opt")
    return parse_shape_sets(options.shapes, declared, inferred(given, declared, usual))


def make_feeds(engine: Engine, options: argparse.Namespace) -> list[dict[str, HostArray]]:
    """For each set of shapes, the given inputs and random ones for the rest."""
    inputs = {each.name: each for each in engine.bindings if each.is_input}
    feeds, rng = load_inputs(options.input, list(inputs)), np.random.default_rng(abs(options.seed))
    sets = shape_sets(engine, options, {name: array.shape for name, array in feeds.items()})
    for name in sets[-1].keys() - inputs.keys():
        raise SameDiffError(f"The engine has no input {name!r}. {suggest(name, inputs)}")
    return [
        {
            name: feeds[name] if name in feeds else random_input(each, sizes.get(name), rng)
            for name, each in inputs.items()
        }
        for sizes in sets
    ]
