"""TensorFlow 2's TensorLists, and TensorFlow 1's TensorArrays, whose flow stands for the list."""

import itertools
from dataclasses import replace
from typing import Any

from samediff.errors import SameDiffError
from samediff.graph import DType, SDVariable, Shape, cast, known_dims, known_value, literal
from samediff.graph.types import INT32, INT64
from samediff.importing.values import Count, fixed_integers
from samediff.ops import array, math
from samediff.ops.array.sizes import as_size, dims_of, size_for
from samediff.tensorflow.lists import TensorList, as_count
from samediff.tensorflow.operands import entries, operands_of
from samediff.tensorflow.registry import TensorFlowNode as Node
from samediff.tensorflow.registry import converter

V = SDVariable
_HANDLE = object()


def _element(shape: V) -> list[Count] | None:
    return entries(shape) if shape.ndim else None


def _declared(items: TensorList, shape: V) -> TensorList:
    """A reader may know the items' shape where the maker did not."""
    is_known = items.element is not None and not any(
        isinstance(n, int) and n < 0 for n in items.element
    )
    return items if is_known or not shape.ndim else replace(items, element=_element(shape))


def _is_every_index(indices: V, size: Count) -> bool:
    """Whether they are the range from 0 to `size`, as they are for stack and unstack."""
    bounds = operands_of(next(iter(operands_of(indices, "cast")), indices), "arange")
    is_range = bool(bounds) and known_value(bounds[0]) == 0 and known_value(bounds[2]) == 1
    length = size if isinstance(size, int) else known_dims(size)[0]
    return is_range and length is not None and indices.shape == (length,)


def _gathered(items: TensorList, indices: V) -> V:
    rows = items.stacked()
    return rows if _is_every_index(indices, items.size) else array.take(rows, indices, 0)


def _scattered(items: TensorList, indices: V, rows: V) -> TensorList:
    is_empty = items.rows is None and not items.writes and not items.carried
    is_whole = _is_every_index(indices, items.size) or (
        items.grows and known_dims(as_size(items.size)) == (0,)
    )
    if is_empty and is_whole and _is_every_index(indices, dims_of(rows)[0]):
        return replace(TensorList.of(rows), grows=items.grows)
    if items.grows:
        size = as_count(math.maximum(as_size(items.size), size_for(indices)))
        items = replace(items, size=size, has_grown=True)
    earlier = items.stacked(array.zeros(array.shape(rows)[1:], rows.dtype))
    return replace(TensorList.of(array.scatter(earlier, indices, rows)), grows=items.grows)


def _joined(items: TensorList) -> tuple[V, V]:
    """The items end to end, and their lengths."""
    if (parts := items.items()) is not None:
        return array.concatenate(parts), array.stack([array.size(x, 0) for x in parts])
    rows = items.stacked()
    count, length, *rest = dims_of(rows)
    return array.reshape(rows, [count * length, *rest]), array.full([count], as_size(length))


def _split(items: TensorList, x: V, lengths: V) -> TensorList:
    bounds = itertools.accumulate(fixed_integers(lengths, "the lengths"), initial=0)
    for i, (start, stop) in enumerate(itertools.pairwise(bounds)):
        items = items.written(literal(i, INT64), x[start:stop], may_grow=True)
    return items


@converter("EmptyTensorList")
def empty(node: Node, shape: V, most: V, *, element_dtype: DType, shape_type: DType) -> TensorList:
    return TensorList(element_dtype, 0, _element(shape))


@converter("TensorListReserve")
def reserve(
    node: Node, shape: V, size: V, *, element_dtype: DType, shape_type: DType
) -> TensorList:
    return TensorList(element_dtype, as_count(size), _element(shape))


@converter("TensorListFromTensor")
def from_tensor(
    node: Node, x: V, shape: V, *, element_dtype: DType, shape_type: DType
) -> TensorList:
    return TensorList.of(x)


@converter("TensorListStack")
def stack(
    node: Node, items: TensorList, shape: V, *, element_dtype: DType, num_elements: int = -1
) -> V:
    rows = _declared(items, shape).stacked()
    return (
        rows
        if num_elements in (-1, rows.shape[0])
        else array.reshape(rows, [num_elements, *dims_of(rows)[1:]])
    )


@converter("TensorListGetItem")
def get_item(node: Node, items: TensorList, index: V, shape: V, *, element_dtype: DType) -> V:
    return _declared(items, shape).item(index)


@converter("TensorListSetItem")
def set_item(
    node: Node, items: TensorList, index: V, item: V,
    *, element_dtype: DType, resize_if_index_out_of_bounds: bool = False,
) -> TensorList:  # fmt: skip
    return items.written(index, item, resize_if_index_out_of_bounds)


@converter("TensorListPushBack")
def push_back(node: Node, items: TensorList, item: V, *, element_dtype: DType) -> TensorList:
    return items.appended(item)


@converter("TensorListLength")
def length(node: Node, items: TensorList) -> V:
    if items.carried and (items.grows or items.has_grown):
        raise SameDiffError(
            "a loop reads the length of a list that it grows. Count with a variable"
        )
    return cast(as_size(items.size), INT32)


@converter("TensorListGather")
def gather(node: Node, items: TensorList, indices: V, shape: V, *, element_dtype: DType) -> V:
    return _gathered(_declared(items, shape), indices)


@converter("TensorListScatterIntoExistingList")
def scatter(
    node: Node, items: TensorList, rows: V, indices: V, *, element_dtype: DType
) -> TensorList:
    return replace(
        _scattered(replace(items, grows=not items.carried), indices, rows), grows=items.grows
    )


@converter("TensorListConcatV2")
def concatenate(
    node: Node, items: TensorList, shape: V, lengths: V, *, element_dtype: DType, shape_type: DType
) -> dict[str, V]:
    return dict(zip(("tensor", "lengths"), _joined(_declared(items, shape)), strict=True))


@converter("TensorListSplit")
def split(
    node: Node, x: V, shape: V, lengths: V, *, element_dtype: DType, shape_type: DType
) -> TensorList:
    return _split(TensorList(element_dtype, 0), x, lengths)


@converter("TensorArrayV3")
def tensor_array(
    node: Node, size: V, *, dtype: DType, element_shape: Shape | None = None,
    dynamic_size: bool = False, clear_after_read: bool = True,
    identical_element_shapes: bool = False, tensor_array_name: str = "",
) -> dict[str, Any]:  # fmt: skip
    """The last three only save memory, and check what an import sees anyway."""
    element = (
        None if element_shape is None else [n if isinstance(n, int) else -1 for n in element_shape]
    )
    return {
        "handle": _HANDLE,
        "flow": TensorList(dtype, as_count(size), element, grows=dynamic_size),
    }


@converter("TensorArrayWriteV3")
def write(node: Node, handle: Any, index: V, item: V, flow: TensorList) -> TensorList:
    return flow.written(index, item)


@converter("TensorArrayReadV3")
def read(node: Node, handle: Any, index: V, flow: TensorList, *, dtype: DType) -> V:
    return flow.item(index)


@converter("TensorArraySizeV3")
def size(node: Node, handle: Any, flow: TensorList) -> V:
    return length(node, flow)


@converter("TensorArrayGatherV3")
def gather_from_array(
    node: Node,
    handle: Any,
    indices: V,
    flow: TensorList,
    *,
    dtype: DType,
    element_shape: Shape | None = None,
) -> V:
    return _gathered(flow, indices)


@converter("TensorArrayScatterV3")
def scatter_into_array(
    node: Node, handle: Any, indices: V, rows: V, flow: TensorList
) -> TensorList:
    return _scattered(flow, indices, rows)


@converter("TensorArrayConcatV3")
def concatenate_array(
    node: Node,
    handle: Any,
    flow: TensorList,
    *,
    dtype: DType,
    element_shape_except0: Shape | None = None,
) -> dict[str, V]:
    return dict(zip(("value", "lengths"), _joined(flow), strict=True))


@converter("TensorArraySplitV3")
def split_into_array(node: Node, handle: Any, x: V, lengths: V, flow: TensorList) -> TensorList:
    return _split(flow, x, lengths)
