"""The time of an engine from a TensorFlow model, over that of one from its ONNX twin.

python -m benchmarks.twins SAVED_MODEL TWIN.onnx 8,224,224,3
"""

import argparse
import timeit
from collections.abc import Callable

import numpy as np

from samediff import SameDiff, VariableType


def served(sd: SameDiff, images: np.ndarray) -> Callable[[], np.ndarray]:
    (x,), (y,) = sd.variables(VariableType.PLACEHOLDER), sd._interface.shapes
    context = sd.build_engine(y, [{x.name: (images.shape,) * 3}]).create_execution_context()
    return lambda: context.execute({x.name: images})[y.name]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "twin", "shape"):
        parser.add_argument(name)
    options = parser.parse_args()
    data = np.random.default_rng(0).random([*map(int, options.shape.split(","))], "float32")
    graphs = SameDiff.from_tensorflow(options.model), SameDiff.from_onnx(options.twin)
    calls = [served(sd, data) for sd in graphs]
    error = np.abs(calls[0]() - (exact := calls[1]())).max() / np.abs(exact).max()
    ours, twin = np.median([[timeit.timeit(f, number=1) for f in calls] for _ in range(21)], 0)
    print(f"{ours * 1e3:.1f} ms over {twin * 1e3:.1f} ms: {ours / twin:.2f}, error {error:.0e}")
