"""Bands of matrices. A band is packed with a row for each diagonal, the highest first."""

from typing import NamedTuple

from samediff.errors import SameDiffError, choice
from samediff.graph import SDVariable, cast, literal
from samediff.graph.types import INT64
from samediff.importing.values import Count, fixed_integers, is_number, scalar
from samediff.ops import array, math
from samediff.ops.array.sizes import as_size, dims_of
from samediff.tensorflow.operands import entries
from samediff.tensorflow.registry import TensorFlowNode as Node
from samediff.tensorflow.registry import converter

V = SDVariable

_ALIGNMENTS = "left_left", "left_right", "right_left", "right_right"


class Band(NamedTuple):
    """`align` says at which end the short diagonals lie: those above the main one, then below."""

    low: int
    high: int
    align: str

    @classmethod
    def of(cls, node: Node, k: V | None, align: str) -> "Band":
        """From a node's input and attribute. Before the third version, all lie to the left."""
        ends = [0] if k is None else fixed_integers(k, "the diagonals")
        if len(ends) not in (1, 2) or ends[0] > ends[-1]:
            raise SameDiffError(f"k is {ends}, but must be a diagonal, or a lower and an upper one")
        align = choice("align", align, _ALIGNMENTS) if node.op_type.endswith("V3") else "left_left"
        return cls(ends[0], ends[-1], align)

    def width(self, rows: Count, columns: Count) -> V:
        """The length of its longest diagonal."""
        room = as_size(rows + min(self.high, 0)), as_size(columns - max(self.low, 0))
        return math.maximum(math.minimum(*room), 0)

    def extent(self, diagonal: V, rows: Count, columns: Count) -> tuple[V, V]:
        """Where in its row a diagonal starts, and its length."""
        length = math.minimum(rows + math.minimum(diagonal, 0), columns - math.maximum(diagonal, 0))
        above, below = (side == "right" for side in self.align.split("_"))
        is_right = ((diagonal > 0) & above) | ((diagonal < 0) & below)
        return array.where(is_right, self.width(rows, columns) - length, 0), length

    def unpacked(self, packed: V, rows: Count, columns: Count, others: V) -> V:
        """The matrices that have this band, and `others` outside it."""
        packed = packed[..., None, :] if self.low == self.high else packed
        i, j = array.arange(as_size(rows))[:, None], array.arange(as_size(columns))
        is_inside = (j - i >= self.low) & (j - i <= self.high)
        places = self.high - (j - i), math.minimum(i, j) + self.extent(j - i, rows, columns)[0]
        return _picked(packed, is_inside, places, others)


def _picked(x: V, is_inside: V, places: tuple[V, V], others: V) -> V:
    if 0 in x.shape[-2:]:  # the places outside need something to read
        x = array.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, 1)] * 2)
    return array.where(
        is_inside, x[(..., *(array.where(is_inside, each, 0) for each in places))], others
    )


@converter("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def from_band(
    node: Node, packed: V, k: V | None = None, rows: V | None = None, columns: V | None = None,
    filler: V | None = None, *, align: str = "RIGHT_LEFT",
) -> V:  # fmt: skip
    """A size of -1 is the least that fits; if both are, the matrices are square."""
    band, width = Band.of(node, k, align), dims_of(packed)[-1]
    given = [-1 if n is None else entries(n)[0] for n in (rows, columns)]
    spare = [-min(band.high, 0), max(band.low, 0)]
    spare = [max(spare)] * 2 if all(is_number(n, -1) for n in given) else spare
    m, n = (width + more if is_number(n, -1) else n for n, more in zip(given, spare, strict=True))
    return band.unpacked(packed, m, n, literal(0, packed.dtype) if filler is None else filler)


@converter("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def set_band(node: Node, x: V, packed: V, k: V | None = None, *, align: str = "RIGHT_LEFT") -> V:
    rows, columns = dims_of(x)[-2:]
    return Band.of(node, k, align).unpacked(packed, rows, columns, x)


@converter("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def pack_band(
    node: Node, x: V, k: V | None = None, filler: V | None = None, *, align: str = "RIGHT_LEFT"
) -> V:
    band, (rows, columns) = Band.of(node, k, align), dims_of(x)[-2:]
    if band.low == band.high:
        return array.diagonal(x, band.low, -2, -1)
    diagonals = literal(range(band.high, band.low - 1, -1), INT64)[:, None]
    start, length = band.extent(diagonals, rows, columns)
    steps = array.arange(band.width(rows, columns)) - start
    places = steps - math.minimum(diagonals, 0), steps + math.maximum(diagonals, 0)
    others = literal(0, x.dtype) if filler is None else filler
    return _picked(x, (steps >= 0) & (steps < length), places, others)


@converter("MatrixBandPart")
def keep_band(node: Node, x: V, lower: V, upper: V) -> V:
    """A negative count keeps the whole triangle."""
    lower, upper = (cast(scalar(each), INT64) for each in (lower, upper))
    diagonals = array.arange(array.size(x, -1)) - array.arange(array.size(x, -2))[:, None]
    is_kept = ((lower < 0) | (-diagonals <= lower)) & ((upper < 0) | (diagonals <= upper))
    return array.where(is_kept, x, False)


@converter("Diag")
def from_diagonal(node: Node, x: V) -> V:
    return array.reshape(array.diag(array.flatten(x)), dims_of(x) * 2)


@converter("DiagPart")
def diagonal(node: Node, x: V) -> V:
    half = x.ndim // 2
    square = array.reshape(x, [array.size(x, range(half)), array.size(x, range(half, x.ndim))])
    return array.reshape(array.diagonal(square), dims_of(x)[:half])
