"""Tells which initializers are weights. ONNX does not say, so their use decides."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from samediff.graph.types import FLOATS, HostArray
from samediff.importing.tensors import Role, may_be_weights
from samediff.onnx.definitions import nested_nodes
from samediff.onnx.tensors import TYPE_CODES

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
    "GroupQueryAttention": slice(3, 10),
    "MatMulNBits": slice(1, 5),
    "MultiHeadAttention": slice(6, None),
}
_READS_NO_VALUES = ("Shape", "Size")
_MULTIPLY = ("Div", "Einsum", "FusedMatMul", "MatMul", "Mul")
_MOVE = (
    "Cast", "Concat", "Expand", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Transpose",
    "Unsqueeze",
)  # fmt: skip
_READ_TABLES = {"Gather", "Mul", *_MOVE}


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
        self._counted = _counted(graph, nodes)
        self._settings: set[str] = set()
        for node in reversed(nodes):
            self._settings.update(filter(None, _settings_of(node)))
            makes_setting = any(y in self._settings and y not in from_data for y in node.output)
            is_own_value = self.is_parted(node) and node.input[0] in stored
            if makes_setting and node.op_type not in _READS_NO_VALUES and not is_own_value:
                self._settings.update(filter(None, node.input))

    def of(self, name: str, array: HostArray) -> Role:
        """The role of one initializer."""
        if array.dtype in FLOATS and array.ndim and array.size and self._is_statistic(name):
            return Role.STATISTIC
        if not may_be_weights(array):
            return Role.CONSTANT
        is_epsilon = array.size == 1 and self._is_added_under_root(name)
        is_fixed = name in self._settings or is_epsilon or self._is_made_up(name, array)
        is_fixed = is_fixed or self._holds_frequencies(name, array)
        return Role.CONSTANT if is_fixed else Role.WEIGHT

    def find_rotary_tables(self, arrays: Mapping[str, HostArray]) -> None:
        """Notes the cosines and sines that an exporter has computed: their squares add up to 1."""
        groups = defaultdict(list)
        for name, array in arrays.items():
            uses = {node.op_type for node in self._readers[name]}
            if array.dtype in FLOATS and array.ndim > 1 and array.size > 1 and uses <= _READ_TABLES:
                groups[array.shape].append(name)
        for pair in (pair for group in groups.values() for pair in itertools.pairwise(group)):
            a, b = (arrays[name].astype(np.float32) for name in pair)
            radii = np.hypot(a, b)
            if np.ptp(radii) < 0.02 * radii.max() < np.ptp(np.abs(a)):
                self._settings.update(pair)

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

    def _holds_frequencies(self, name: str, array: HostArray) -> bool:
        """Whether it only multiplies positions, to make the angles of a Sin or a Cos.

        Positions may be fed as floats, but then only a geometric series is taken for frequencies.
        """
        values = array.ravel().astype(float)
        steps = np.diff(np.log(values)) if values.min() > 0 else np.zeros(0)
        is_series = steps.size > 1 and np.ptp(steps) < 0.05 * np.abs(steps).min()
        pending, seen, is_angle = [name], {name}, False
        while pending:
            for node in self._readers[pending.pop()]:
                if node.op_type in ("Cos", "Sin"):
                    is_angle = True
                elif node.op_type in (*_MULTIPLY, *_MOVE):
                    factors = {*node.input} - seen if node.op_type in _MULTIPLY else set()
                    if not is_series and not factors <= self._counted:
                        return False
                    pending += [y for y in node.output if y not in seen]
                    seen.update(node.output)
                elif node.op_type not in _READS_NO_VALUES:
                    return False
        return is_angle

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


def _settings_of(node: onnx.NodeProto) -> Sequence[str]:
    inputs = list(node.input)
    if (node.domain, node.op_type) == ("com.microsoft", "Attention"):
        return inputs[3:5]  # the bias of its scores comes next, and may be learnt
    return inputs[_SETTINGS.get(node.op_type, slice(0))]


def _counted(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """The values that follow from integers, shapes and single numbers alone, as positions do."""
    floats = {TYPE_CODES[dtype] for dtype in FLOATS}
    counted = {x.name for x in graph.input if x.type.tensor_type.elem_type not in floats}
    counted |= {t.name for t in graph.initializer if t.data_type not in floats or not t.dims}
    for node in nodes:
        if node.op_type in _READS_NO_VALUES or counted.issuperset(filter(None, node.input)):
            counted.update(node.output)
    return counted
