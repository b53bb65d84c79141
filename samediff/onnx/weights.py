"""Tells which initializers are weights. ONNX does not say, so their use decides."""

import enum
import re
from collections import defaultdict

import numpy as np
import onnx

from samediff.graph.types import FLOATS, HostArray
from samediff.onnx.definitions import nested_nodes

_TAKE_ONE_VALUE = (
    "Clip", "DequantizeLinear", "Dropout", "Expand", "OneHot", "Pad", "Pow", "QLinearConv",
    "QLinearMatMul", "QuantizeLinear", "Reshape", "Resize", "RotaryEmbedding", "Slice", "STFT",
    "Tile", "Upsample",
)  # fmt: skip
# The inputs that set an op up, as sizes, bounds and quantisation scales do.
_SETTINGS = {
    **dict.fromkeys(("ConstantOfShape", "Range"), slice(0, None)),
    **dict.fromkeys(_TAKE_ONE_VALUE, slice(1, None)),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), slice(2, None)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), slice(4, 7)),
    "Attention": slice(3, None),
    "BatchNormalization": slice(3, None),
}
_READS_NO_VALUES = ("Shape", "Size")
# No weight is this far below zero, but the entries of an attention mask are.
_MASKED = -1e4


class Role(enum.Enum):
    """What training does with an initializer."""

    WEIGHT = enum.auto()
    STATISTIC = enum.auto()
    CONSTANT = enum.auto()


class Roles:
    """The roles of a model's initializers, those of its subgraphs included."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph, self._is_from_torch = model.graph, model.producer_name == "pytorch"
        nodes = list(nested_nodes(graph.node))
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        stored = {tensor.name for tensor in graph.initializer}
        from_data = {value.name for value in graph.input} - stored
        for node in nodes:
            for name in node.input:
                self._readers[name].append(node)
            if node.op_type not in _READS_NO_VALUES and not from_data.isdisjoint(node.input):
                from_data.update(node.output)
        self._settings: set[str] = set()
        for node in reversed(nodes):
            self._settings.update(filter(None, node.input[_SETTINGS.get(node.op_type, slice(0))]))
            makes_setting = any(y in self._settings and y not in from_data for y in node.output)
            is_own_value = self.is_parted(node) and node.input[0] in stored
            if makes_setting and node.op_type not in _READS_NO_VALUES and not is_own_value:
                self._settings.update(filter(None, node.input))

    def of(self, name: str, array: HostArray) -> Role:
        """The role of one initializer."""
        if array.dtype not in FLOATS or not array.ndim or not array.size:
            return Role.CONSTANT
        if self._is_statistic(name):
            return Role.STATISTIC
        is_epsilon = array.size == 1 and self._is_added_under_root(name)
        is_mask = not float(np.min(array)) > _MASKED
        is_fixed = name in self._settings or is_epsilon or is_mask or self._is_made_up(name, array)
        return Role.CONSTANT if is_fixed else Role.WEIGHT

    def is_parted(self, node: onnx.NodeProto) -> bool:
        """Whether a node that reads an initializer stands for another with the same values.

        torch writes a parameter that happens to equal an earlier one as an Identity of that one.
        """
        return self._is_from_torch and node.op_type == "Identity"

    def _is_made_up(self, name: str, array: HostArray) -> bool:
        """Whether torch's exporter added it: a factor, or the unit scale inside a group norm."""
        in_norm = any(node.op_type == "InstanceNormalization" for node in self._readers[name])
        is_nameless = self._is_from_torch and bool(re.fullmatch(r"val_\d+", name))
        return is_nameless and (array.size == 1 or in_norm)

    def _is_statistic(self, name: str) -> bool:
        """Whether it is the mean or the variance of one batch-norm layer, and nothing else."""
        layers = {(node.op_type, *node.input[1:]) for node in self._readers[name]}
        if len(layers) != 1:
            return False
        op_type, *vectors = layers.pop()
        return op_type == "BatchNormalization" and name in vectors[2:] and vectors.count(name) == 1

    def _is_added_under_root(self, name: str) -> bool:
        sums = (node.output[0] for node in self._readers[name] if node.op_type == "Add")
        return any(node.op_type == "Sqrt" for total in sums for node in self._readers[total])
