"""Factorisations and linear systems. Vectors are compared in ways that do not see their signs."""

import itertools

import numpy as np

from tests.tensorflow_.cases import case, floats, integers

TALL, B = floats(2, 5, 3, dtype="float64"), floats(2, 4, 2, dtype="float64")
SQUARE = floats(2, 4, 4, dtype="float64")
LOPSIDED = SQUARE + 9 * np.eye(4)  # either triangle makes a positive definite matrix
BOTH = False, True


def svd(tf, x):
    s, u, v = tf.linalg.svd(x)
    return s, u * u, v * v, u @ tf.linalg.adjoint(v), tf.linalg.svd(x, compute_uv=False)


def full_factors(tf, x):
    (s, u, v), (q, r) = tf.linalg.svd(x, full_matrices=True), tf.linalg.qr(x, full_matrices=True)
    return s, u @ tf.linalg.adjoint(u), v * v, q, r


case("cholesky", lambda tf, x: tf.linalg.cholesky(x), LOPSIDED, any_batch=True)
case("eigh", lambda tf, x: (tf.linalg.eigvalsh(x), tf.linalg.eigh(x)[1] ** 2), SQUARE)
case("svd", svd, TALL, any_batch=True)
case("wide_svd", svd, TALL.swapaxes(1, 2))
case("full_factors", full_factors, TALL, gradients=False)
case("qr", lambda tf, x: (tf.linalg.qr(x), tf.linalg.qr(tf.linalg.adjoint(x))), TALL)
case(
    "lu",
    lambda tf, x: (tf.linalg.lu(x), tf.linalg.lu(x[0], tf.int64)),
    SQUARE,
    gradients=False,
    any_batch=True,
)
case(
    "determinants",
    lambda tf, x: (tf.linalg.det(x), tf.linalg.slogdet(x)[1]),
    SQUARE,
    any_batch=True,
)
case(
    "signs",
    lambda tf, x: (tf.linalg.slogdet(x), tf.linalg.det(x[:, :0, :0]), tf.linalg.inv(x[:0])),
    SQUARE,
    gradients=False,
)
case(
    "systems",
    lambda tf, a, b: [(tf.linalg.inv(a, t), tf.linalg.solve(a, b, t)) for t in BOTH],
    SQUARE,
    B,
    any_batch=True,
)
case(
    "triangular",
    lambda tf, a, b: [
        tf.linalg.triangular_solve(a[0], b, *way) for way in itertools.product(BOTH, BOTH)
    ],
    LOPSIDED,
    B,
)
case(
    "least_squares",
    lambda tf, a, b: [
        tf.raw_ops.MatrixSolveLs(matrix=m, rhs=b, l2_regularizer=np.float64(0.3), fast=fast)
        for m in (a[..., :2], a)
        for fast in BOTH
    ],
    floats(2, 4, 6, dtype="float64"),
    B,
    gradients=False,
)
case(
    "tridiagonal",
    lambda tf, d, b: (tf.linalg.tridiagonal_solve(d, b), tf.linalg.tridiagonal_matmul(d, b)),
    SQUARE[:, :3],
    B,
)
case("exponential", lambda tf, x: tf.linalg.expm(x), SQUARE, gradients=False)
case("cross", lambda tf, x: tf.linalg.cross(x[0], x[1]), TALL)
case("integer_cross", lambda tf, x: tf.linalg.cross(x[0], x[1]), integers(2, 3, low=-9, high=9))
