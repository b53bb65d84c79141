"""What the compiler made of a model, in a few lines, so that no miss is silent."""

from collections import Counter

from samediff.compiler.driver import Compilation
from samediff.compiler.kernels.regions import Region
from samediff.graph.registry import is_built_in
from samediff.graph.traversal import nested_ops

_FUSED = {
    "attention": "attention",
    "prefix_attention": "attention",
    "short_attention": "attention",
    "rotary": "rotary embedding",
    "normalize": "norm",
    "gelu_erf": "GELU",
    "gelu_tanh": "GELU",
    "silu": "SiLU",
    "gated": "gated activation",
}


def summarise(compilation: Compilation) -> str:
    """The fused ops; what runs those that have kernels; and each attention that is not fused."""
    ops = nested_ops(compilation.outputs)
    inner = (each for op in ops for each in (op.body.ops if isinstance(op, Region) else [op]))
    names = (op.op_name for op in inner if is_built_in(type(op)))
    fused = Counter(_FUSED[name] for name in names if name in _FUSED)
    lines = [f"Fused: {', '.join(f'{n} × {name}' for name, n in fused.items()) or 'nothing'}."]
    for choice, count in Counter(compilation.job.choices).items():
        lines.append(f"{count} × {choice.op_name} runs on {choice.implementation}.")
        lines += (f"  Not on {refusal}." for refusal in choice.refusals)
    for node, reason in compilation.job.misses:
        lines.append(f"Not fused as attention: the softmax {node!r}, as {reason}.")
    return "\n".join(lines)
