"""Makes an op of a JAX function."""

import functools
import inspect
import uuid
from collections.abc import Callable
from typing import Any

from samediff.graph.op import DynamicCustomOp
from samediff.graph.operands import Operand


def wrap_jax(function: Callable[..., Any], name: str | None = None) -> Callable[..., Any]:
    """A JAX function as a function of graph variables; it works as a decorator too.

    Positional arguments are the op's inputs, and keyword-only ones its attributes. A tuple of
    results gives a tuple of variables. Dtypes, shapes and gradients follow from JAX. To load a
    saved graph, wrap the function under the same `name` first; by default it is the function's.

    >>> from samediff import wrap_jax
    >>> softer = wrap_jax(lambda x, *, by=2.0: x / by, name="softer")
    >>> softer(SameDiff().constant([1.0, 4.0]), by=4.0).eval().tolist()
    [0.25, 1.0]
    """
    name = name or f"jax:{getattr(function, '__name__', '<lambda>')}"
    if name == "jax:<lambda>":  # so that a file never loads with another nameless function
        name = f"jax:lambda_{uuid.uuid4().hex[:8]}"
    parameters = inspect.signature(function).parameters.values()
    keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY]

    def lower(self: DynamicCustomOp, *arrays: Any) -> Any:
        return function(*arrays, **{p.name: getattr(self, f"_{p.name}") for p in keywords})

    # The underscore keeps an attribute like `key` or `name` apart from the op's own members.
    fields = {f"_{p.name}": p.default for p in keywords if p.default is not p.empty}
    fields |= {"__annotations__": {f"_{p.name}": Any for p in keywords}, "__module__": "wrapped"}
    op_class: type[DynamicCustomOp] = type(
        "Wrapped", (DynamicCustomOp,), {"op_name": name, "lower": lower, **fields}
    )

    @functools.wraps(function)
    def apply(*inputs: Operand, **attributes: Any) -> Any:
        outputs = op_class.node(*inputs, **{f"_{k}": v for k, v in attributes.items()}).outputs
        return outputs[0] if len(outputs) == 1 else outputs

    return apply
