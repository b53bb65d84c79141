"""Small models written as text, and onnxruntime as the reference."""

import numpy as np
import onnx
import onnxruntime

from samediff import SameDiff

onnxruntime.set_default_logger_severity(4)


def model(text, opset=17, domains=(), **initializers):
    """The model whose graph is `(inputs) => (outputs) {nodes}`; functions may follow it."""
    imports = ", ".join([f'"" : {opset}', *(f'"{domain}" : 1' for domain in domains)])
    parsed = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]> main {text}")
    for name, value in initializers.items():
        array = np.asarray(value)
        is_python_float = array.dtype == float and not isinstance(value, np.ndarray)
        array = array.astype("float32") if is_python_float else array
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return parsed


def runtime_model(text, opset=17, **initializers):
    """As `model`, with `ms.` for the domain of onnxruntime's own ops."""
    return model(text.replace("ms.", "com.microsoft."), opset, ["com.microsoft"], **initializers)


def load(*args, **kwargs):
    return SameDiff.from_onnx(model(*args, **kwargs))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def runtime(proto):
    """A function from feeds to onnxruntime's outputs, by name. It ignores the feeds it lacks."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    source = proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else proto
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    inputs, outputs = ([x.name for x in xs] for xs in (session.get_inputs(), session.get_outputs()))

    def run(feeds):
        results = session.run(None, {name: np.asarray(feeds[name]) for name in inputs})
        return dict(zip(outputs, results, strict=True))

    return run


def assert_agrees(sd, proto, *feed_sets, tolerance=1e-5):
    """The graph gives what onnxruntime does for the model, for each of the feeds."""
    run = runtime(proto)
    for feeds in feed_sets:
        expected = run(feeds)
        for name, actual in sd.output(feeds, list(expected)).items():
            np.testing.assert_allclose(
                actual, expected[name], tolerance, tolerance, err_msg=name, strict=True
            )


def assert_imports(proto, *feed_sets, **options):
    sd = SameDiff.from_onnx(proto)
    assert_agrees(sd, proto, *feed_sets, **options)
    return sd


def assert_exports(outputs, *feed_sets, **options):
    proto = outputs[0].sd.to_onnx(outputs)
    onnx.checker.check_model(proto, full_check=True)
    assert [y.name for y in proto.graph.output] == [y.name for y in outputs]
    assert_agrees(outputs[0].sd, proto, *feed_sets, **options)
    return proto


def trained(sd):
    return {variable.name for variable in sd.variables() if variable.trainable}
