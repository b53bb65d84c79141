"""Resampled images."""

import numpy as np

from tests.tensorflow_.cases import case, floats, integers

X = floats(2, 6, 7, 2)
SIZES = (12, 21), (4, 3), (1, 9), (6, 41)
MODES = {}, {"align_corners": True}, {"half_pixel_centers": True}
KERNELS = [
    "box", "gaussian", "keyscubic", "lanczos1", "lanczos3", "lanczos5", "mitchellcubic", "triangle",
]  # fmt: skip


def resized(name, modes=MODES):
    return lambda tf, x: [
        getattr(tf.raw_ops, name)(images=x, size=size, **mode) for size in SIZES for mode in modes
    ]


for name in ("ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor"):
    case(name, resized(name), X, any_batch=True)
    case(
        f"{name}_of_bytes", resized(name, MODES[2:]), integers(1, 14, 1, 1, high=255, dtype="uint8")
    )
case("area", resized("ResizeArea", MODES[:2]), X, gradients=False, any_batch=True)
case(
    "nearest_at_ties",
    lambda tf, x: [
        tf.raw_ops.ResizeNearestNeighbor(images=x, size=[n, 1], **mode)
        for n in (22, 41, 74, 82, 123)
        for mode in MODES
    ],
    np.arange(26, dtype="int32").reshape(1, -1, 1, 1),
)
case(
    "computed_size",
    lambda tf, x: [
        tf.image.resize(x[None], tf.shape(x)[:2] * 3 // 2, method)
        for method in ("area", "bicubic", "bilinear", "lanczos3", "nearest")
    ],
    X[0],
    any_batch=True,
    gradients=False,
)
case(
    "scale_and_translate",
    lambda tf, x: [
        tf.raw_ops.ScaleAndTranslate(
            images=x,
            size=[5, 12],
            scale=[0.6, 1.7],
            translation=[0.9, -1.1],
            kernel_type=kernel,
            antialias=smooth,
        )
        for kernel in KERNELS
        for smooth in (False, True)
    ],
    X,
)


def crops(tf, x, boxes, images, methods=("bilinear", "nearest")):
    return [
        tf.image.crop_and_resize(x, boxes, images, size, method, -3)
        for size in ((4, 7), (1, 2))
        for method in methods
    ]


BOXES = floats(9, 4, low=-0.2, high=1.2)
case(
    "crops",
    lambda tf, *inputs: crops(tf, *inputs, ["bilinear"]),
    X,
    BOXES,
    integers(9, high=2),
    any_batch=True,
)
case(
    "crops_to_the_edge",
    crops,
    X,
    np.clip(floats(200, 4, low=-1), 0, 1),
    integers(200, high=2),
    gradients=False,
)
case("no_crops", crops, X, BOXES[:0], integers(0), gradients=False)
