"""Imported recurrent layers as RNN, GRU and LSTM nodes, which runtimes have fast kernels for."""

from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

from samediff.graph import DType, DynamicCustomOp, SDVariable, Shape, cast
from samediff.graph.attributes import attribute_key
from samediff.graph.body import BodyOp
from samediff.graph.rewrite import Mapped, Variables, map_bodies, rewrite
from samediff.graph.types import INT32
from samediff.onnx.converters.recurrent import LENGTHS_PLACE, spelled_out
from samediff.onnx.writer import Value, Writer, exporter
from samediff.ops.rnn.origin import RecurrentOrigin

V = SDVariable


class _Layer(DynamicCustomOp, _registered=False):
    """The ONNX node. It is only ever written."""

    op_name = "sd_recurrent_layer"
    op_type: str
    places: tuple[int, ...]
    settings: tuple[tuple[str, Any], ...]
    shapes: tuple[Shape, ...]

    def lower(self, *inputs: Any) -> NoReturn:
        raise NotImplementedError

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        return [input_types[0]] * len(self.shapes)

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> Sequence[Shape]:
        return self.shapes


@exporter(_Layer.op_name)
def layer(w: Writer, op: _Layer, *inputs: V) -> Sequence[Value]:
    given = dict(zip(op.places, inputs, strict=True))
    if LENGTHS_PLACE in given:
        given[LENGTHS_PLACE] = cast(given[LENGTHS_PLACE], INT32)
    listed = [given.get(place, "") for place in range(max(given) + 1)]
    return w.add_many(op.op_type, listed, len(op.outputs), **dict(op.settings))


def with_whole_layers(outputs: Variables, outer: Mapped | None = None) -> Variables:
    """`outputs` with one node for each imported layer, unless an edit has reached inside it.

    `outer` has the values that the parameters of the bodies around `outputs` stand for.
    """
    captured = dict(outer or {})
    built: dict[Hashable, tuple[Variables, Variables]] = {}

    def restore(op: DynamicCustomOp) -> Variables | None:
        if isinstance(op, BodyOp):
            for body in op.bodies.values():
                pairs = zip(body.inputs[op.varying :], op.operands[op.varying :], strict=True)
                captured.update(pairs)
            return map_bodies(op, lambda inner: with_whole_layers(inner, captured)).outputs
        if not isinstance(op, RecurrentOrigin):
            return None
        y, *inputs = op.args
        if (key := (op.op_type, op.places, op.settings, *inputs)) not in built:
            built[key] = _both_forms(op)
        parts, whole = built[key]
        return [whole[op.output] if _is_same(y, parts[op.output], captured) else y]

    return rewrite(outputs, restore)


def _both_forms(op: RecurrentOrigin) -> tuple[Variables, Variables]:
    """The layer's outputs as the importer builds them, and from one node."""
    given = dict(zip(op.places, op.args[1:], strict=True))
    parts = spelled_out(op.op_type, *map(given.get, range(max(given) + 1)), **dict(op.settings))
    shared = {name: op.attributes[name] for name in ("op_type", "places", "settings")}
    return parts, _Layer.node(*op.args[1:], **shared, shapes=[y.shape for y in parts]).outputs


def _is_same(first: V, second: V, captured: Mapped) -> bool:
    """Whether the same ops compute both from the same values."""

    def source(x: V) -> V:
        while x in captured:
            x = captured[x]
        return x

    def form(x: V, op: DynamicCustomOp) -> tuple[object, ...]:
        # Each loop that is built gets a family of its own.
        keys = (attribute_key(value) for name, value in op.attributes.items() if name != "family")
        return op.op_name, x._index, len(op.args), *keys

    pending, seen = [(first, second)], set[tuple[int, int]]()
    while pending:
        a, b = map(source, pending.pop())
        if a is not b and (id(a), id(b)) not in seen:
            if a.op is None or b.op is None or form(a, a.op) != form(b, b.op):
                return False
            seen.add((id(a), id(b)))
            pending += zip(a.op.args, b.op.args, strict=True)
    return True
