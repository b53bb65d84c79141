"""Run by TensorFlow's Python: writes each graph of a family, with its results and gradients."""

import sys
import traceback
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.meta_graph import strip_graph_default_valued_attrs

from tests.tensorflow_.cases import all_cases, floats


def write(case, path):
    v1 = tf.compat.v1
    (v1.disable_control_flow_v2 if case.version_1 else v1.enable_control_flow_v2)()
    with tf.Graph().as_default() as graph:
        feeds = {}
        for i, x in enumerate(case.inputs):
            shape = (None, *x.shape[1:]) if case.any_batch and x.ndim else x.shape
            feeds[v1.placeholder(x.dtype, shape, f"x{i}")] = x
        results = tf.nest.flatten(case.function(tf, *feeds))
        outputs = {f"y{i}": tf.identity(y, f"y{i}") for i, y in enumerate(results)}
        meta = v1.MetaGraphDef(graph_def=graph.as_graph_def())
        with v1.Session() as session:
            arrays = session.run(outputs, feeds)
        varied, slopes = [x for x in feeds if x.dtype.is_floating and case.gradients], {}
        for name, y in outputs.items():
            if varied and y.dtype.is_floating:
                weights = floats(*arrays[name].shape, dtype=y.dtype.name, seed=7)
                found = tf.gradients(y * weights, varied, unconnected_gradients="zero")
                for x, slope in zip(varied, found, strict=True):
                    slopes[f"{name} {x.op.name}"] = tf.convert_to_tensor(slope)
        with v1.Session() as session:  # a gradient changes the loops that the first one ran
            arrays |= session.run(slopes, feeds)
    path.with_suffix(".pb").write_bytes(meta.graph_def.SerializeToString())
    strip_graph_default_valued_attrs(meta)  # as in a SavedModel
    path.with_suffix(".stripped").write_bytes(meta.graph_def.SerializeToString())
    np.savez(path.with_suffix(".npz"), **arrays)


if __name__ == "__main__":
    folder, family, *names = sys.argv[1:]
    for name in names:
        try:
            write(all_cases()[family][name], Path(folder, name))
        except Exception:
            Path(folder, f"{name}.error").write_text(traceback.format_exc())
