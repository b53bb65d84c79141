"""Converters: functions that build another format's node from its inputs and attributes."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, TypeAlias

from samediff.errors import SameDiffError
from samediff.graph import DynamicCustomOp, SDVariable
from samediff.graph.registry import is_built_in, registered_ops

# It takes the node, then the inputs, then the attributes by keyword.
Converter: TypeAlias = Callable[..., Any]

_SPELLINGS = {
    "onnx": ("onnxName", "init_from_onnx", "initFromOnnx"),
    "tensorflow": ("tensorflowName", "init_from_tensorflow", "initFromTensorFlow"),
}


def takes_attribute(function: Converter, name: str) -> bool:
    """Whether a converter handles an attribute."""
    return any(p.name == name or p.kind is p.VAR_KEYWORD for p in _parameters(function))


def check_call(function: Converter, inputs: Sequence[object], attributes: Collection[str]) -> None:
    """Raises if a node lacks an input or attribute that its converter needs."""
    for place, parameter in enumerate(_parameters(function)):
        is_required = parameter.default is parameter.empty and parameter.name not in attributes
        if is_required and parameter.kind is parameter.KEYWORD_ONLY:
            raise SameDiffError(f"it needs the attribute {parameter.name!r}")
        is_absent = place >= len(inputs)
        if is_required and parameter.kind is parameter.POSITIONAL_OR_KEYWORD and is_absent:
            raise SameDiffError(f"it needs the input {parameter.name!r}, at position {place}")


def from_op_classes(
    system: Literal["onnx", "tensorflow"], built_in: Callable[[type], bool] = lambda kind: False
) -> dict[str, Converter]:
    """A converter for each user's op that has a name there, and for the chosen `built_in` ops."""
    naming, *reading = _SPELLINGS[system]
    found = {}
    for kind in registered_ops().values():
        is_chosen = built_in(kind) or not is_built_in(kind)
        if is_chosen and isinstance(name := _name_of(kind, naming), str):
            found[name] = _one_to_one(kind, *reading)
    return found


def _name_of(kind: type[DynamicCustomOp], member: str) -> object:
    """SameDiff's spelling is a method, which an op may override. Some raise if there is no name."""
    try:
        return getattr(kind.__new__(kind), member)()
    except Exception:
        return None


def _one_to_one(kind: type[DynamicCustomOp], *spellings: str) -> Converter:
    # Only a class or static method is the hook, so an op may use the name for anything else.
    hooks = (inspect.getattr_static(kind, name, None) for name in spellings)
    hook = next((x for x in hooks if isinstance(x, classmethod | staticmethod)), None)
    read = dict if hook is None else hook.__get__(None, kind)

    def convert(node: Any, *inputs: SDVariable, **attributes: Any) -> Any:
        outputs = kind.node(*inputs, **read(**attributes)).outputs
        return outputs if outputs[1:] else outputs[0]

    keyword = inspect.Parameter.KEYWORD_ONLY
    taken = (
        [inspect.Parameter(name, keyword, default=None) for name in kind._defaults]
        if hook is None
        else [
            p if p.kind is p.VAR_KEYWORD else p.replace(kind=keyword)
            for p in inspect.signature(read).parameters.values()
        ]
    )
    whole = inspect.signature(convert)
    vars(convert)["__signature__"] = whole.replace(
        parameters=[*[*whole.parameters.values()][:2], *taken]
    )
    return convert


@functools.lru_cache(1024)
def _parameters(function: Converter) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())[1:]
