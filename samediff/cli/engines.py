"""`samediff build`, `run` and `inspect`."""

import argparse
import time
from pathlib import Path

import numpy as np

from samediff.cli.arguments import save_outputs
from samediff.cli.models import (
    add_input_arguments,
    add_model_arguments,
    is_engine_file,
    make_feeds,
    open_engine,
    open_graph,
    shape_sets,
)
from samediff.errors import SameDiffError
from samediff.graph.types import describe_type


def add_build_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "-o", "--save", metavar="FILE", help="by default the model's name with .engine"
    )


def build(options: argparse.Namespace) -> None:
    """Build an engine and save it."""
    if is_engine_file(options.model) and options.shapes:
        raise SameDiffError(f"{options.model} is built already, so --shapes cannot apply.")
    target = _target(options.save or Path(options.model).with_suffix(".engine"), options.model)
    start = time.perf_counter()
    engine = open_engine(options)
    engine.save(target)
    print(f"{engine}\nBuilt {target} in {time.perf_counter() - start:.1f} s")


def _target(path: str | Path, model: str) -> Path:
    if Path(path).exists() and Path(path).samefile(model):
        raise SameDiffError(f"Saving would overwrite {model}. Name another file with --save.")
    return Path(path)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_input_arguments(parser)
    parser.add_argument("-o", "--save", metavar="FILE", help="a .npz or .npy file to write")


def run(options: argparse.Namespace) -> None:
    """Run a model once, and print or save its outputs."""
    engine = open_engine(options)
    context = engine.create_execution_context()
    context.set_optimization_profile(options.profile)
    for feeds in make_feeds(engine, options):
        outputs = context.execute(feeds)
        for name, array in outputs.items():
            print(f"{name}: {describe_type(array.dtype, array.shape)}")
            print(np.array2string(array, threshold=40, precision=5))
    if options.save:
        save_outputs(_target(options.save, options.model), outputs)


def add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--graph", action="store_true", help="list the graph's variables, and build nothing"
    )


def inspect(options: argparse.Namespace) -> None:
    """Show what was fused in a model, its bindings and its layers."""
    if options.graph:
        if is_engine_file(options.model):
            raise SameDiffError(f"{options.model} is an engine. Leave out --graph.")
        print(open_graph(options)[0].summary())
        return
    engine = open_engine(options)
    is_dynamic = any(b.is_input and (b.is_shape_input or -1 in b.shape) for b in engine.bindings)
    if is_dynamic and not options.shapes and not engine.profiles[0]:
        print(f"{engine}\nGive --shapes to see the fused layers.")
    else:
        for shapes in shape_sets(engine, options, {}):
            inspection = engine.inspect(shapes)
            print(inspection.summary, engine, inspection._table(), sep="\n\n")
