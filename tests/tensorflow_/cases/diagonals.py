"""Bands of matrices."""

import numpy as np

from tests.tensorflow_.cases import case, floats, integers

X = floats(2, 4, 5)
BANDS = 0, 2, -3, (-1, 2), (1, 3), (-3, -1)


def through_bands(align):
    def function(tf, x):
        for k in BANDS:
            yield (packed := tf.linalg.diag_part(x, k=k, padding_value=9, align=align))
            yield tf.linalg.set_diag(x, packed * packed, k=k, align=align)
            yield tf.linalg.diag(packed, k=k, padding_value=7, align=align)
            yield tf.linalg.diag(packed, k=k, num_rows=4, num_cols=5, align=align)

    return lambda tf, x: list(function(tf, x))


for align in ("LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"):
    case(align.lower(), through_bands(align), X, gradients=False)
case(
    "slopes",
    lambda tf, x: (
        tf.linalg.diag_part(x, k=(-1, 1)),
        tf.linalg.set_diag(x, x[:, 0, :4]),
        tf.linalg.diag(x, k=(-1, 2)),
    ),
    X,
)
case(
    "any_size",
    lambda tf, x: (
        tf.linalg.diag_part(x, k=(-1, 1)),
        tf.linalg.set_diag(x, x[:, 0]),
        tf.linalg.diag(x[:, 0], k=1),
        tf.linalg.diag(x[0], k=-1, num_cols=5),
        tf.eye(tf.shape(x)[0]),
    ),
    X[0],
    any_batch=True,
    gradients=False,
)
case(
    "early_versions",
    lambda tf, x: [
        tf.raw_ops.MatrixDiag(diagonal=x),
        tf.raw_ops.MatrixDiag(diagonal=x[..., :0]),
        tf.raw_ops.MatrixDiagPart(input=x),
        tf.raw_ops.MatrixSetDiag(input=x, diagonal=x[..., 0]),
        tf.raw_ops.MatrixDiagV2(diagonal=x, k=[-2, 1], num_rows=-1, num_cols=-1, padding_value=3),
        tf.raw_ops.MatrixDiagPartV2(input=x, k=[-2, 3], padding_value=3),
        tf.raw_ops.MatrixSetDiagV2(input=x, diagonal=x[..., :4], k=[-1, 2]),
    ],
    integers(2, 4, 5, high=99),
)
case(
    "band_part",
    lambda tf, x, n: (
        [tf.linalg.band_part(x, *ends) for ends in ((0, -1), (-1, 0), (1, 2), (n, n))]
        + [tf.linalg.band_part(x > 0, 0, 1)]
    ),
    X,
    np.int64(1),
    any_batch=True,
)
case(
    "tensors",
    lambda tf, x: (tf.linalg.tensor_diag(x[0, :2]), tf.linalg.tensor_diag_part(x)),
    floats(2, 3, 2, 3),
)
