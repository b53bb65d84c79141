"""If, Loop and Scan."""

import contextlib
from collections.abc import Sequence
from typing import Any

from samediff.errors import SameDiffError
from samediff.graph import SDVariable, known_value, literal
from samediff.graph.types import INT64
from samediff.importing.values import UnknownValue, scalar
from samediff.onnx.definitions import moves_slices
from samediff.onnx.ranks import branching
from samediff.onnx.registry import Body, Node, TensorSequence, converter
from samediff.ops import array
from samediff.ops.array.sizes import data_size

V = SDVariable

# Exporters write a loop with no count as one with the largest integer.
_ENDLESS = 2**31 - 1
MOST_UNROLLED_TRIPS = 64
# A loop with a bound makes all of its trips, if idle ones. Beyond this it counts them first.
_MOST_IDLE_TRIPS = 1024


@converter("If")
def branch(node: Node, condition: V, *, then_branch: Body, else_branch: Body) -> Sequence[Any]:
    if (known := known_value(condition)) is not None:
        return then_branch() if known.item() else else_branch()
    try:
        return node.sd._build(branching, scalar(condition), then_branch, else_branch)
    except UnknownValue:
        raise
    except SameDiffError as error:
        # Exporters guard with If what does not fit some shapes, so one branch alone may do.
        what = f"its branches cannot both be built ({str(error).rstrip('.')}), so its condition"
        raise UnknownValue(condition, what) from None


@converter("Loop")
def loop(
    node: Node, count: V | None = None, condition: V | None = None, *initials: V, body: Body
) -> Sequence[V]:
    if any(isinstance(initial, TensorSequence) for initial in initials):
        raise SameDiffError("it carries a value of the sequence type. Stack that as a scan output")
    start = literal(True) if condition is None else scalar(condition)
    if count is not None and (known := known_value(count)) is not None and known.item() >= _ENDLESS:
        count = None
    known = None if count is None else known_value(count)
    if known is not None and 0 < known.item() <= MOST_UNROLLED_TRIPS and moves_slices(body.graph):
        with contextlib.suppress(_MayStop):
            return node.sd._build(_unrolled, body, known.item(), start, initials)
    wiring = node.sd.add_loop()
    trip, going = wiring.add_recurrence(literal(0, INT64)), wiring.add_recurrence(start)
    carries = [wiring.add_recurrence(initial) for initial in initials]
    goes_on, *results = body(trip.output, going.output, *(each.output for each in carries))
    trip.set_next(trip.output + 1)
    going.set_next(scalar(goes_on))
    for carry, following in zip(carries, results, strict=False):
        carry.set_next(following)

    stays_true = goes_on is going.output or bool(known_value(goes_on))
    stops_early = count is None or not stays_true
    stacked = results[len(carries) :] if any(node.outputs[len(carries) :]) else []
    is_bounded = known is not None and known.item() <= _MOST_IDLE_TRIPS
    if stops_early and stacked and count is not None and not is_bounded:
        wiring.add_trip_limit(going.output & (trip.output < scalar(count)), "while")
        count = None
    elif stops_early:
        wiring.add_trip_limit(going.output, "while")
    if count is not None:
        most = node.sd.math.maximum(scalar(count), 0)
        wiring.add_trip_limit(most if stops_early else array.where(start, most, 0), "count")
    stacks = [wiring.add_loop_output(y, "concatenate") for y in stacked]
    if stops_early and stacked and count is not None:
        trips = data_size(wiring.add_loop_output(trip.output), most)
        stacks = [y[:trips] for y in stacks]
    return [*(wiring.add_loop_output(each.output) for each in carries), *stacks]


class _MayStop(Exception):
    """Only a run can tell how many trips a loop makes."""


def _unrolled(body: Body, trips: int, going: V, carries: Sequence[V]) -> list[V]:
    """Each trip by itself, so that its slices may have lengths of their own."""
    stacked = []
    for trip in range(trips):
        if not known_value(going):
            raise _MayStop
        going, *results = body(literal(trip, INT64), going, *carries)
        carries = results[: len(carries)]
        stacked.append(results[len(carries) :])
    return [*carries, *map(array.stack, zip(*stacked, strict=True))]


def _batched_scan(
    node: Node, body: Body, count: int, directions: Sequence[int], lengths: V | None, *inputs: V
) -> Sequence[V]:
    """Opset 8's Scan, whose states are [batch, ...] and whose sequences [batch, time, ...]."""
    states, sequences = list(inputs[:-count]), list(inputs[-count:])
    for i in (i for i, is_reversed in enumerate(directions) if is_reversed):
        x = sequences[i]
        sequences[i] = (
            array.flip(x, 1) if lengths is None else array.reverse_sequence(x, lengths, 1, 0)
        )

    def step(carries: list[V], given: tuple[V, list[V]]) -> tuple[list[V], list[V]]:
        trip, slices = given
        results = node.sd.vmap(body)(*carries, *slices)
        if lengths is not None:
            olds: list[V | int] = [*carries, *[0] * (len(results) - len(carries))]
            results = [
                array.where(array.expand_dims(trip < lengths, range(1, y.ndim)), y, old)
                for y, old in zip(results, olds, strict=True)
            ]
        return results[: len(carries)], results[len(carries) :]

    trips = array.arange(array.size(sequences[0], 1))
    by_time = [array.swapaxes(x, 0, 1) for x in sequences]
    finals, stacked = node.sd.scan(step, states, (trips, by_time))
    return [*finals, *(array.swapaxes(y, 0, 1) for y in stacked)]


@converter("Scan")
def scan(
    node: Node,
    *inputs: V,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Sequence[V]:
    if node.opset < 9:
        if scan_input_axes or scan_input_directions or scan_output_axes or scan_output_directions:
            raise SameDiffError("before opset 9 it has no axes, and only `directions`")
        return _batched_scan(node, body, num_scan_inputs, directions, *inputs)
    if directions:
        raise SameDiffError("from opset 9 on, its directions are called scan_input_directions")
    n = len(inputs) - num_scan_inputs

    def step(carries: list[V], slices: list[V]) -> tuple[list[V], list[V]]:
        results = body(*carries, *slices)
        return results[:n], results[n:]

    def directed(x: V, i: int, directions: Sequence[int]) -> V:
        return array.flip(x, 0) if directions and directions[i] else x

    sequences = [
        directed(
            array.moveaxis(x, scan_input_axes[i] if scan_input_axes else 0, 0),
            i,
            scan_input_directions,
        )
        for i, x in enumerate(inputs[n:])
    ]
    finals, stacked = node.sd.scan(step, list(inputs[:n]), sequences)
    outputs = [
        array.moveaxis(
            directed(y, i, scan_output_directions),
            0,
            scan_output_axes[i] if scan_output_axes else 0,
        )
        for i, y in enumerate(stacked)
    ]
    return [*finals, *outputs]
