"""The shapes and the arrays that an engine is run with."""

import argparse

import numpy as np

from samediff.cli.arguments import Shapes, inferred, note, parse_shape_sets, random_input
from samediff.cli.inputs import Wanted, load_inputs
from samediff.errors import SameDiffError, suggest
from samediff.graph.types import HostArray, Shape
from samediff.inference import Engine
from samediff.inference.profiles import at_bound


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    """Where the inputs come from."""
    parser.add_argument(
        "--input",
        nargs="+",
        action="extend",
        metavar="[NAME=]FILE",
        help=".npy, .npz, ONNX's .pb or raw binary files; other inputs are random",
    )
    parser.add_argument("--profile", type=int, default=0, help="the engine's optimisation profile")
    parser.add_argument("--seed", type=int, default=0, help="for random inputs")


def _declared(engine: Engine) -> dict[str, Shape]:
    inputs = engine._plan.inputs
    return {x.name: x.shape for x in inputs.placeholders if x.name not in inputs.shape_inputs}


def _usual(engine: Engine, options: argparse.Namespace) -> Shapes:
    index = engine._plan.profile_index(getattr(options, "profile", 0))
    return at_bound(engine.profiles[index], "opt")


def shape_sets(engine: Engine, options: argparse.Namespace, given: Shapes) -> list[Shapes]:
    """Each set of `--shapes`. The rest follows from them and from those `given`, or is as usual."""
    declared = _declared(engine)
    return parse_shape_sets(
        options.shapes, declared, inferred(given, declared, _usual(engine, options))
    )


def make_feeds(engine: Engine, options: argparse.Namespace) -> list[dict[str, HostArray]]:
    """For each set of shapes, the given inputs and random ones for the rest."""
    inputs = {each.name: each for each in engine.bindings if each.is_input}
    typed = parse_shape_sets(options.shapes or options.opt_shapes, _declared(engine))[-1]
    usual, unread = _usual(engine, options), engine._plan.settings.unread_inputs
    wanted = {
        name: Wanted(
            x.dtype, x.shape if x.is_shape_input else typed.get(name, x.shape), usual.get(name)
        )
        for name, x in inputs.items()
    }
    feeds, rng = (
        load_inputs(options.input, wanted, unread),
        np.random.default_rng(abs(options.seed)),
    )
    sets = shape_sets(engine, options, {name: array.shape for name, array in feeds.items()})
    for name in sets[-1].keys() - {*inputs, *unread}:
        raise SameDiffError(f"The engine has no input {name!r}. {suggest(name, inputs)}")
    if options.is_pasted:
        sets = [_with_ones(engine, sizes) for sizes in sets]
    return [
        {
            name: feeds[name] if name in feeds else random_input(each, sizes.get(name), rng)
            for name, each in inputs.items()
        }
        for sizes in sets
    ]


def _with_ones(engine: Engine, sizes: Shapes) -> Shapes:
    """As in trtexec, a dim that nothing decides is 1."""
    declared = _declared(engine)
    for x in (x for x in engine.bindings if x.name in declared and -1 in x.shape):
        if x.name not in sizes:
            shape = tuple(map(abs, x.shape))
            note(f"No shape is given for {x.name!r}, so it is run as {shape}. Give --shapes.")
            sizes = inferred(sizes | {x.name: shape}, declared, {})
    return sizes
