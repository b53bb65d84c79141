"""Runs nodes as JAX operations. Under `jax.jit` this is the lowering."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

import jax
import jax.numpy as jnp
import numpy as np

from samediff.errors import SameDiffError, first_line
from samediff.graph.abstract import as_outputs
from samediff.graph.effects import current_effects
from samediff.graph.known import known_value
from samediff.graph.op import DynamicCustomOp
from samediff.graph.subgraph import Subgraph
from samediff.graph.traversal import sorted_ops
from samediff.graph.types import FLOATS, describe_type, may_equal
from samediff.graph.variable import SDVariable
from samediff.graph.vjp import Pullback, Vjp, linearise


def evaluate(outputs: Sequence[SDVariable], given: Mapping[SDVariable, Any]) -> list[jax.Array]:
    """The values of `outputs`, from those of their leaves. The graph must be specialised."""
    ops = sorted_ops(outputs, stop=given.__contains__)
    values = dict(given)
    # An op and its default gradient share one call of jax.vjp, so that the op runs once.
    differentiated = {(op.forward.key, op.forward.args) for op in ops if isinstance(op, Vjp)}
    pullbacks: dict[Hashable, Pullback] = {}

    effects = current_effects()

    def run(op: DynamicCustomOp, arrays: list[Any]) -> Any:
        for fault in op.faults(*arrays) if effects.fault is not None else ():
            effects.check(op, fault)
        if differentiated and (op.key, op.args) in differentiated:
            results, pullbacks[op.key, op.args] = linearise(op, arrays)
            return results
        if isinstance(op, Vjp) and (pull := pullbacks.get((op.forward.key, op.forward.args))):
            return pull(arrays[op.arity :])
        return op.lower(*arrays)

    for op in ops:
        static = op.static_inputs()
        arrays = [_static(op, x) if i in static else values[x] for i, x in enumerate(op.args)]
        try:
            with jax.named_scope(scope_of(op)):
                results = _conform(op, as_outputs(run(op, arrays)))
        except SameDiffError:
            raise
        except Exception as error:
            given_types = ", ".join(map(str, op.args))
            message = f"The {op} failed on {given_types}: {first_line(error)}"
            raise SameDiffError(message) from None
        if effects.watch:
            effects.watch(op, arrays, results)
        values.update(zip(op.outputs, results, strict=True))
    return [values[output] for output in outputs]


def evaluate_body(body: Subgraph, *arrays: Any) -> list[jax.Array]:
    """The outputs of `body` for one value per parameter."""
    return evaluate(body.outputs, dict(zip(body.inputs, arrays, strict=True)))


def scope_of(op: DynamicCustomOp) -> str:
    """How a node appears in XLA's metadata; the brackets set it apart from JAX's own scopes."""
    return f"<{quote(op.op_name)}:{quote(op.name, safe='/+ ')}>"  # a # would end a trace's event


def nodes_in_scope(metadata: str) -> list[tuple[str, str]]:
    """The op names and node names that `scope_of` left in a text, outermost first."""
    found = re.findall(r"<([\w.%~/-]+):([^<>]+)>", metadata)
    return [(unquote(op_name), unquote(name)) for op_name, name in found]


def _static(op: DynamicCustomOp, arg: SDVariable) -> Any:
    value = known_value(arg)
    if value is None:
        raise SameDiffError(
            f"The {op} takes a size from {arg}, which is not known before the graph runs. "
            "Pass size=, or compute it from constants, shapes and placeholders."
        )
    return value


def _conform(op: DynamicCustomOp, results: list[Any]) -> list[jax.Array]:
    """Holds an op to the types that it declared."""
    if len(results) != len(op.outputs):
        raise SameDiffError(
            f"The {op} declares {len(op.outputs)} outputs, but gave {len(results)}."
        )
    arrays = []
    for result, output in zip(results, op.outputs, strict=True):
        array = jnp.asarray(result)
        dtype = np.dtype(array.dtype)
        # JAX's defaults are 64 bits wide here, which the author of an op should not have to mind.
        widened = dtype.itemsize == 8 and (dtype in FLOATS) == (output.dtype in FLOATS)
        if not may_equal(array.shape, output.shape) or not (dtype == output.dtype or widened):
            raise SameDiffError(
                f"The {op} declares {describe_type(output.dtype, output.shape)}, but lower gave "
                f"{describe_type(dtype, array.shape)}. Make lower agree with "
                "calculate_output_data_types and calculate_output_shape."
            )
        is_exact = dtype == output.dtype and not jax.typeof(array).weak_type
        arrays.append(array if is_exact else jax.lax.convert_element_type(array, output.dtype))
    return arrays
