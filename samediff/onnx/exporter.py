"""Writes a graph, in inference mode, as an ONNX model."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from samediff.compiler.program import Program
from samediff.compiler.quantized.freezing import with_stored_weights
from samediff.compiler.recipes import cleaned_up
from samediff.errors import SameDiffError
from samediff.graph import DynamicCustomOp, SDVariable, VariableType
from samediff.graph.rewrite import rewrite_everywhere
from samediff.graph.traversal import sorted_ops
from samediff.graph.types import NARROW
from samediff.onnx import exporters  # noqa: F401  (fills the table)
from samediff.onnx.definitions import find_schema
from samediff.onnx.exporters.recurrent import with_whole_layers
from samediff.onnx.tensors import describe
from samediff.onnx.writer import EXPORTERS, Names, Writer, written_out
from samediff.version import __version__

OPSET = 20
_IR_VERSION = 9  # the oldest that has this opset, so that older runtimes load the model
# These pass their first input on, and serve training, checks, sizing, marking or debugging alone.
DROPPED = ("check", "sd_data_size", "sd_print", "sd_recurrent_origin", "track_average")


def export_model(outputs: Sequence[SDVariable]) -> onnx.ModelProto:
    """The model that computes `outputs`, with their names and those of its inputs and weights."""
    outputs, sd = list(dict.fromkeys(outputs)), outputs[0].sd
    program = Program.of(with_whole_layers(outputs), training=False)
    results = rewrite_everywhere(
        program.outputs, lambda op: op.args[:1] if op.op_name in DROPPED else None
    )
    results = cleaned_up(program.with_outputs(results)).outputs
    results = with_stored_weights(results, lambda x: np.asarray(program.sources[x]._stored()))
    _check_exportable(results)

    place = {variable: i for i, variable in enumerate(sd.variables())}
    sources = program.with_outputs(results).leaves()
    sources |= {x: x for x in sd._interface.unread if x not in set(sources.values())}
    named = [
        leaf
        for leaf in sorted(sources, key=lambda leaf: place.get(sources[leaf], -1))
        if leaf.kind is not VariableType.CONSTANT and sources[leaf] is not sd._entropy
    ]
    # ONNX's random ops take no key, so nothing reads the entropy.
    given = {leaf: "" for leaf in sources if sources[leaf] is sd._entropy}
    given |= {leaf: leaf.name for leaf in named}
    wanted = {result: output.name for output, result in zip(outputs, results, strict=True)}
    writer = Writer(Names(each.name for each in (*named, *outputs)), given, wanted)
    for output, result in zip(outputs, results, strict=True):
        writer.copy(result, output.name)

    inputs = [x for x in named if x.kind is VariableType.PLACEHOLDER]
    graph = helper.make_graph(
        writer.nodes,
        "samediff",
        [describe(x.name, x.dtype, x.shape) for x in inputs],
        [describe(y.name, y.dtype, sd._interface.shape_of(y)) for y in outputs],
    )
    is_newer = any(map(_needs_next_opset, _needed_ops(results)))
    model = helper.make_model(
        graph,
        ir_version=_IR_VERSION + is_newer,
        opset_imports=[helper.make_opsetid("", OPSET + is_newer)],
        producer_name="samediff",
        producer_version=__version__,
    )
    helper.set_model_props(model, dict(sd._interface.metadata))
    for leaf in (leaf for leaf in named if leaf.kind is VariableType.VARIABLE):
        tensor = numpy_helper.from_array(np.asarray(sources[leaf]._stored()), leaf.name)
        model.graph.initializer.add().CopyFrom(tensor)
    return model


def is_exportable(op_class: type[DynamicCustomOp]) -> bool:
    """Whether it has an exporter, or is an ONNX op with the same inputs and attributes."""
    if op_class.op_name in (*EXPORTERS, *DROPPED):
        return True
    schema = find_schema("", op_class.onnx_name, OPSET) if op_class.onnx_name else None
    return schema is not None and op_class._defaults.keys() <= schema.attributes.keys()


def _needs_next_opset(op: DynamicCustomOp) -> bool:
    """It brought blocks, 4 and 16 bits for quantised values, and the moving of 8-bit floats."""
    is_scaling = op.op_name.endswith("quantize")
    by_blocks = is_scaling and any(x.ndim - x.shape.count(1) > 1 for x in op.args[1:])
    is_long = is_scaling and op.args[2].dtype.itemsize == 2
    return by_blocks or is_long or any(x.dtype in NARROW for x in (*op.args, *op.outputs))


def _check_exportable(outputs: Sequence[SDVariable]) -> None:
    missing: dict[str, DynamicCustomOp] = {}
    for op in _needed_ops(outputs):
        if not is_exportable(type(op)):
            missing.setdefault(op.op_name, op)
    if missing:
        raise SameDiffError(
            "\n".join(["These ops have no form in ONNX:", *(f"  {op}" for op in missing.values())])
            + "\nExport values that do not need them. An op of your own is written as the ONNX op "
            "that its onnx_name names, if that has its attributes."
        )


def _needed_ops(outputs: Iterable[SDVariable]) -> Iterator[DynamicCustomOp]:
    for op in sorted_ops(outputs, stop=lambda variable: written_out(variable) is not None):
        yield op
        for body in op.bodies.values():
            yield from _needed_ops(body.outputs)
