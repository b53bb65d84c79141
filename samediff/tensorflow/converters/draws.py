"""Random ops. They draw from the graph's seed, so a node's own seeds have no effect."""

from samediff.graph import DType, SDVariable, cast
from samediff.graph.types import INT64
from samediff.importing.values import scalar
from samediff.ops import array, random
from samediff.ops.array.sizes import dims_of
from samediff.tensorflow.operands import entries
from samediff.tensorflow.registry import TensorFlowNode as Node
from samediff.tensorflow.registry import converter

V = SDVariable

_STANDARD = {
    "RandomStandardNormal": random.normal,
    "RandomUniform": random.uniform,
    "TruncatedNormal": random.truncated_normal,
}


@converter(*_STANDARD)
def draw(node: Node, shape: V, *, dtype: DType, seed: int = 0, seed2: int = 0) -> V:
    return _STANDARD[node.op_type](0.0, 1.0, entries(shape), dtype)


@converter("RandomUniformInt")
def draw_integers(node: Node, shape: V, low: V, high: V, *, seed: int = 0, seed2: int = 0) -> V:
    return random.integers(low, high, entries(shape), low.dtype)


@converter("RandomGamma")
def draw_gamma(node: Node, shape: V, alpha: V, *, seed: int = 0, seed2: int = 0) -> V:
    return random.gamma(alpha, 1.0, [*entries(shape), *dims_of(alpha)], alpha.dtype)


@converter("RandomPoissonV2")
def draw_poisson(
    node: Node, shape: V, rate: V, *, dtype: DType = INT64, seed: int = 0, seed2: int = 0
) -> V:
    return cast(random.poisson(rate, [*entries(shape), *dims_of(rate)]), dtype)


@converter("Multinomial")
def draw_classes(
    node: Node, logits: V, count: V, *, output_dtype: DType = INT64, seed: int = 0, seed2: int = 0
) -> V:
    batch, classes = dims_of(logits)
    repeated = array.broadcast_to(logits[:, None], [batch, scalar(count), classes])
    return cast(random.categorical(repeated), output_dtype)


@converter("RandomShuffle")
def shuffle(node: Node, x: V, *, seed: int = 0, seed2: int = 0) -> V:
    return random.permutation(x) if x.ndim else x
