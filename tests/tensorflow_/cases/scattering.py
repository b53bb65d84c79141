"""Writing at index tuples, and sparse tensors."""

import numpy as np

from tests.tensorflow_.cases import case, floats, integers

X, PAIRS = floats(4, 3, 2), np.int64([[0, 1], [1, 0], [1, 2], [3, 2]])


def all_ways(tf, x, indices, updates, **attributes):
    return [
        getattr(tf.raw_ops, f"TensorScatter{way}")(
            tensor=x, indices=indices, updates=updates, **attributes
        )
        for way in ("Add", "Sub", "Update", "Max", "Min")
    ], tf.raw_ops.ScatterNd(
        indices=indices, updates=updates, shape=tf.shape(x, indices.dtype), **attributes
    )


case("tuples", all_ways, X, PAIRS, floats(4, 2), any_batch=True)
case("repeats", all_ways, X, integers(2, 5, 1, high=4), floats(2, 5, 3, 2), gradients=False)
case("nothing", all_ways, X, PAIRS[:0], floats(0, 2), gradients=False)
case(
    "ignored",
    lambda tf, *inputs: all_ways(tf, *inputs, bad_indices_policy="IGNORE"),
    X,
    np.int32([[0, 1], [-1, 0], [1, 3], [3, 2]]),
    floats(4, 2),
    gradients=False,
)
case(
    "booleans",
    lambda tf, i, u: tf.scatter_nd(i, u, [4]),
    np.int32([[1], [1], [2]]),
    [True, True, False],
)
case(
    "rows",
    lambda tf, x, v: [
        *(
            f(x=tf.raw_ops.DeepCopy(x=x), i=[2, 0], v=v)
            for f in (tf.raw_ops.InplaceAdd, tf.raw_ops.InplaceSub, tf.raw_ops.InplaceUpdate)
        ),
        tf.raw_ops.ScatterNdNonAliasingAdd(input=x, indices=[[1], [1]], updates=v),
    ],
    X,
    floats(2, 3, 2),
    gradients=False,
)
case(
    "slice_update",
    lambda tf, x, v: tf.raw_ops.TensorStridedSliceUpdate(
        input=x,
        begin=[0, 1],
        end=[0, 2],
        strides=[-2, 1],
        value=v,
        begin_mask=1,
        end_mask=1,
        shrink_axis_mask=2,
    ),
    X,
    floats(2, 2),
)
case(
    "to_dense",
    lambda tf, i, v: [
        tf.raw_ops.SparseToDense(
            sparse_indices=places,
            output_shape=np.int64(shape),
            sparse_values=values,
            default_value=9.0,
        )
        for places, shape, values in (
            (i, [4, 3], v),
            (i[1:, 0] + [0, 1, 2], [7], v[0]),
            (i[0, 1], [2], v[0]),
        )
    ],
    PAIRS,
    floats(4),
    gradients=False,
)
case(
    "sparse_arithmetic",
    lambda tf, i, v, x: [
        tf.sparse.add(tf.SparseTensor(i, v, [4, 3]), x),
        tf.sparse.sparse_dense_matmul(tf.SparseTensor(i, v, [4, 3]), x, adjoint_a=True),
        tf.sparse.sparse_dense_matmul(tf.SparseTensor(i, v, [4, 3]), x, adjoint_b=True),
    ],
    PAIRS,
    floats(4),
    floats(4, 3),
)
