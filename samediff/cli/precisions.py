"""`--layer-precisions` and `--quantize`."""

import argparse
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from samediff.cli.arguments import Shapes, note
from samediff.cli.graphs import model_format
from samediff.cli.inputs import Wanted, load_inputs
from samediff.errors import SameDiffError
from samediff.graph import SDVariable, VariableType
from samediff.graph.pins import is_pinned_by
from samediff.graph.traversal import leaves, nested_ops
from samediff.graph.types import HostArray
from samediff.inference.plan import PRECISIONS
from samediff.ops.nn.quantization import Dequantize, FakeQuantize, Quantize
from samediff.samediff import SameDiff

_SHORT = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def layer_precisions(
    texts: Sequence[str] | None, outputs: Sequence[SDVariable], model: str
) -> dict[str, str]:
    """Reads NAME:PRECISION, for a node, a scope or a pattern. "*" stays, and is all the rest."""
    if not texts:
        return {}
    nodes = {op.name for op in nested_ops(tuple(outputs))}
    # An imported node's last op is named after its output, and the others lie in its scope.
    layers = _onnx_nodes(model) if model_format(model) == "onnx" else {}
    pins: dict[str, str] = {}
    for part in (part for text in texts for part in text.split(",")):
        key, _, precision = part.rpartition(":")
        key, precision = key.strip("'\" "), _SHORT.get(precision, precision)
        if not key or precision not in PRECISIONS:
            raise SameDiffError(
                f"Cannot read the layer's precision {part!r}. Write NAME:PRECISION, with one of "
                f"{', '.join([*PRECISIONS, *_SHORT])}."
            )
        is_pattern = "*" in key and key != "*"
        matches = [x for x in {*nodes, *layers} if fnmatchcase(x, key)] if is_pattern else [key]
        names = (name for each in matches for name in (each, *layers.get(each, ())))
        found = [name for name in names if any(is_pinned_by(name, node) for node in nodes)]
        pins |= dict.fromkeys(found or [key], precision)  # the engine refuses an unknown one
    return pins


def _onnx_nodes(path: str) -> dict[str, list[str]]:
    from samediff.onnx.files import read_model

    return {node.name: [*node.output] for node in read_model(path).proto.graph.node if node.name}


def quantized(
    sd: SameDiff, outputs: list[SDVariable], options: argparse.Namespace, shapes: Shapes
) -> list[SDVariable]:
    """The outputs after `--quantize`."""
    if not options.quantize:
        if options.calibration:
            raise SameDiffError("--calibration serves --quantize. Give a scheme, or leave it out.")
        return outputs
    if flags := sorted(options.trtexec_flags & {"--int8", "--fp8", "--int4", "--best"}):
        ops = nested_ops(tuple(outputs))
        if any(isinstance(op, Quantize | Dequantize | FakeQuantize) for op in ops):
            note(f"{flags[0]} changes nothing: the model is quantised already, by its own scales.")
            return outputs
    if not options.calibration and not options.quantize.endswith("_weights"):
        raise SameDiffError(
            f"{flags[0] if flags else f'--quantize {options.quantize}'} needs data to calibrate "
            "on. Give --calibration FILE.npz of real inputs, or else --quantize int8_weights, "
            "which needs none."
        )
    data = _calibration(sd, outputs, options.calibration, shapes) if options.calibration else None
    print(sd.quantize(options.quantize, data, outputs), file=sys.stderr)
    return [sd[y.name] for y in outputs]


def _calibration(
    sd: SameDiff, outputs: Sequence[SDVariable], texts: Sequence[str], shapes: Shapes
) -> dict[str, HostArray]:
    for path in filter(Path.is_file, map(Path, texts)):
        with path.open("rb") as file:
            if file.read(4) == b"TRT-":
                raise SameDiffError(
                    f"{path} is a calibration cache of TensorRT's, which holds scales and no "
                    "data. Give --calibration FILE.npz of real inputs."
                )
    inputs, needed = sd.variables(VariableType.PLACEHOLDER), set(leaves(tuple(outputs)))
    wanted = {}
    for x in (x for x in inputs if x in needed):
        dims = [dim if isinstance(dim, int) else -1 for dim in shapes.get(x.name, x.shape)]
        # A raw file holds any number of examples.
        wanted[x.name] = Wanted(x.dtype, (-1, *dims[1:]) if dims else ())
    return load_inputs(texts, wanted, [x.name for x in inputs if x not in needed])
