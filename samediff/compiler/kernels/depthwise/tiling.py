"""Cuts a depthwise convolution's output into a tile for each thread."""

import math
from dataclasses import asdict, dataclass
from typing import Self

from samediff.compiler.kernels.cuda.launch import filled
from samediff.compiler.kernels.formulas.values import C_TYPES
from samediff.compiler.kernels.kernel import Refusal, Site
from samediff.graph.types import concrete
from samediff.ops.cnn.convolution import Conv

THREADS = 128
_MOST_TAPS, _LONGEST_STRIDE, _LONGEST_SIDE = 49, 4, 7
_MOST_TAPS_IN_PAIRS, _MOST_IN_A_ROW = 25, 36  # for which a thread has the registers
_THREADS_PER_CORE = 320  # with fewer, a smaller tile gains more than its wider margin costs


@dataclass(frozen=True)
class Tiling:
    """The fields of cuda/depthwise.cuh."""

    wide: str
    images: int
    channels: int
    vec: int
    height: int
    width: int
    out_height: int
    out_width: int
    window_height: int
    window_width: int
    stride_down: int
    stride_across: int
    top: int
    left: int
    tile_height: int
    tile_width: int

    @classmethod
    def of(cls, op: Conv, site: Site) -> Self:
        """For the images on one device. A sequence is an image of one row."""
        x, kernel, y = (concrete(each.shape) for each in (*op.args, *op.outputs))
        window = op.spatial(kernel)
        if (
            math.prod(window) > _MOST_TAPS
            or max(op.stride) > _LONGEST_STRIDE
            or max(op.dilation) > 1
        ):
            raise Refusal(
                f"it takes up to {_MOST_TAPS} taps, a stride up to {_LONGEST_STRIDE}, no dilation"
            )
        if max(math.prod(x), math.prod(y)) >= 2**31:
            raise Refusal("an array has 2³¹ elements")
        images, rest = divmod(x[0], site.target.devices)
        if rest:
            raise Refusal("the devices do not divide the batch")
        vec = math.gcd(x[-1], 2) if math.prod(window) <= _MOST_TAPS_IN_PAIRS else 1
        (height, width), stride = (1, *op.spatial(y))[-2:], (1, *op.stride)[-2:]
        window = (1, *window)[-2:]

        def cost(tile: tuple[int, int]) -> float:
            """A thread's instructions, times the turns that a core takes."""
            down, across = ((n - 1) * s + w for n, s, w in zip(tile, stride, window, strict=True))
            threads = (
                images * math.ceil(height / tile[0]) * math.ceil(width / tile[1]) * x[-1] / vec
            )
            steps = (math.prod(tile) + 2) * (math.prod(window) + 8) + 8 * down * across
            is_too_wide = across * vec > _MOST_IN_A_ROW and tile[1] > 1
            busy = max(threads, _THREADS_PER_CORE * site.target.cores)
            return math.inf if is_too_wide else steps * busy

        sides = range(1, _LONGEST_SIDE + 1)
        tile = min(((a, b) for a in sides for b in sides), key=cost)
        before = [each.before for each in op.placements(x, op.spatial(kernel))]
        sizes = (
            *(1, *op.spatial(x))[-2:],
            height,
            width,
            *window,
            *stride,
            *(0, *before)[-2:],
            *tile,
        )
        return cls(C_TYPES[str(op.args[0].dtype)][1], images, x[-1], vec, *sizes)

    @property
    def tiles(self) -> int:
        """How many an image has."""
        down = math.ceil(self.out_height / self.tile_height)
        return down * math.ceil(self.out_width / self.tile_width)

    def blocks(self, tiles: int) -> int:
        """For so many tiles at once."""
        return math.ceil(tiles * self.channels // self.vec / THREADS)

    def source(self, name: str, **fields: object) -> str:
        """A kernel's file, after the geometry."""
        geometry = filled("depthwise.cuh", threads=THREADS, **asdict(self))
        return f"{geometry}\n{filled(name, **fields)}"


def is_depthwise(op: object) -> bool:
    """Whether it convolves each channel by itself, channels last, in one or two dims."""
    if not isinstance(op, Conv) or not op.channels_last or op.maps_last or op.args[0].ndim > 4:
        return False
    x, y = op.args[0], op.outputs[0]
    return 1 < op.groups == x.shape[-1] == y.shape[-1] and 0 not in x.shape
