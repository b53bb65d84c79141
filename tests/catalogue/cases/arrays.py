import math

import numpy as np
from hypothesis import strategies as st

from samediff.testing import RandomArray
from tests.catalogue.kit import (
    INTEGER_DTYPES,
    anything,
    axes_of,
    axis_of,
    booleans,
    broadcasting,
    case,
    floats,
    integers,
    numbers,
    one_of,
    shapes,
    sizes,
    stretchable_to,
    with_axis,
)

fresh_dtypes = one_of("float64", "float32", "int32", "bool")
for name in ("zeros", "ones"):
    case(f"array.{name}", getattr(np, name), st.tuples(shapes(), fresh_dtypes))
    case(f"array.{name}_like", getattr(np, f"{name}_like"), anything())
case("array.full", np.full, st.tuples(shapes(), st.just(RandomArray(()))))
case("array.full_like", np.full_like, st.tuples(floats(), one_of(RandomArray(()), 1.5)))
case(
    "array.arange",
    np.arange,
    st.tuples(one_of(1, 0, -2.5), one_of(7, 0, -6), one_of(2, 1, -3, 0.3)),
)
case("array.arange-fed", np.arange, st.just(integers((), 0, 3)), plain_types=False)
case(
    "array.linspace",
    np.linspace,
    broadcasting(RandomArray, RandomArray).flatmap(
        lambda bounds: st.tuples(*map(st.just, bounds), one_of(4, 1, 0, 7), one_of(True, False))
    ),
)
for name in ("eye", "tri"):
    arguments = st.tuples(sizes(), sizes() | st.none(), st.integers(-3, 3))
    case(f"array.{name}", getattr(np, name), arguments)
case("array.shape", lambda x: np.array(x.shape, int), anything())
case("array.size", np.size, with_axis(anything(min_rank=1)))


@case("array.one_hot", lambda ids, depth: np.eye(depth)[ids])
def _(draw):
    depth = draw(sizes(1))
    return integers(draw(shapes()), 0, depth - 1, draw(one_of(*INTEGER_DTYPES))), depth


@case("array.broadcast_to", np.broadcast_to)
def _(draw):
    shape = draw(shapes())
    return RandomArray(draw(stretchable_to(shape))), shape


case(
    "array.broadcast_arrays", np.broadcast_arrays, broadcasting(RandomArray, RandomArray, booleans)
)
case(
    "array.meshgrid",
    lambda vectors, indexing: np.meshgrid(*vectors, indexing=indexing),
    st.tuples(st.lists(floats(min_rank=1, max_rank=1), min_size=1, max_size=3), one_of("xy", "ij")),
    lambda sd, vectors, indexing: sd.array.meshgrid(*vectors, indexing=indexing),
)


@case("array.reshape", np.reshape)
def _(draw):
    x = draw(anything())
    dims = draw(st.permutations(x.shape))[::-1]
    merged = (math.prod(dims[:2]), *dims[2:])
    return x, draw(one_of(merged, (1, *dims), (-1, *merged[1:]) if all(dims) else dims))


case(
    "array.flatten",
    lambda x, axis: x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])),
    with_axis(anything(min_rank=1)),
)
case("array.expand_dims", np.expand_dims, st.tuples(anything(), one_of(0, -1, (0, -1))))
case("array.flip", np.flip, anything().flatmap(lambda x: st.tuples(st.just(x), axes_of(x))))


@case("array.squeeze", np.squeeze)
def _(draw):
    shape = list(draw(shapes()))
    shape.insert(axis := draw(st.integers(0, len(shape))), 1)
    return RandomArray(shape), axis


@case("array.transpose", np.transpose)
def _(draw):
    x = draw(anything())
    return x, draw(st.none() | st.permutations(range(len(x.shape))))


for name in ("moveaxis", "swapaxes"):

    @case(f"array.{name}", getattr(np, name))
    def _(draw):
        x = draw(anything(min_rank=1))
        return x, draw(axis_of(x)), draw(axis_of(x))


@case("array.concatenate", np.concatenate)
def _(draw):
    x, axis = draw(with_axis(floats(min_rank=1)))
    parts = [list(x.shape) for _ in range(draw(one_of(2, 1, 3)))]
    for shape in parts:
        shape[axis] = draw(sizes())
    return [RandomArray(shape) for shape in parts], axis


@case("array.stack", np.stack)
def _(draw):
    x = draw(anything())
    return [x] * draw(one_of(2, 1, 3)), draw(st.integers(-len(x.shape) - 1, len(x.shape)))


@case("array.split", np.split)
def _(draw):
    x, axis = draw(with_axis(floats(min_rank=1)))
    shape, parts = list(x.shape), draw(one_of(2, 1, 3))
    shape[axis] *= parts
    return RandomArray(shape), draw(one_of(parts, [1], [1, 1, 9])), axis


@case("array.unstack", lambda x, axis: list(np.moveaxis(x, axis, 0)))
def _(draw):
    x, axis = draw(with_axis(floats(min_rank=1, least=1)))
    return RandomArray(x.shape, known_axes=[axis]), axis


def padded(x, widths, mode, value):
    return np.pad(x, widths, mode, **({"constant_values": value} if mode == "constant" else {}))


@case("array.pad", padded)
def _(draw):
    mode = draw(one_of("constant", "reflect", "edge", "symmetric", "wrap"))
    x = draw(numbers(min_rank=1, least=int(mode != "constant")))
    widths = [(draw(one_of(1, 0, 3)), draw(one_of(2, 0, 1))) for _ in x.shape]
    return x, draw(one_of(widths, widths[0], 1)), mode, draw(one_of(3, 0))


case("array.tile", np.tile, st.tuples(anything(), one_of((2, 1), 2, (0,), (1, 2, 1, 2))))
case(
    "array.roll",
    np.roll,
    with_axis(anything(min_rank=1), one_of(1, -2, 7)).map(lambda a: (a[0], a[2], a[1])),
)
case("array.roll-flat", np.roll, st.tuples(floats(), st.just(integers((), -5, 5))))


@case("array.repeat", np.repeat)
def _(draw):
    x, axis = draw(with_axis(anything(min_rank=1)))
    counts = [draw(one_of(2, 0, 1)) for _ in range(x.shape[axis])]
    return x, *draw(one_of((counts, axis), (2, axis), (0, axis), (3, None)))


def repeated_to(x, counts, axis, size):
    places = np.repeat(np.arange(len(counts)), counts)
    return x.take([*places, *[-1] * size][:size], axis)


@case("array.repeat-fed", repeated_to)
def _(draw):
    x, axis = draw(with_axis(floats(min_rank=1, least=1)))
    return x, integers((x.shape[axis],), 0, 3), axis, draw(one_of(5, 1, 9))


for name in ("tril", "triu"):
    case(f"array.{name}", getattr(np, name), st.tuples(anything(min_rank=2), st.integers(-3, 3)))
case("array.diag", np.diag, st.tuples(anything(min_rank=1, max_rank=2), st.integers(-3, 3)))


@case("array.diagonal", np.diagonal)
def _(draw):
    x = draw(anything(min_rank=2))
    return x, draw(st.integers(-3, 3)), *draw(st.permutations(range(len(x.shape))))[:2]


def with_diagonal(x, values):
    x, steps = x.copy(), np.arange(min(x.shape[-2:]))
    x[..., steps, steps] = values
    return x


@case("array.set_diag", with_diagonal)
def _(draw):
    x = draw(floats(min_rank=2))
    return x, RandomArray(draw(stretchable_to((*x.shape[:-2], min(x.shape[-2:])))))
