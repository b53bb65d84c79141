"""What the importers of ONNX and TensorFlow share."""
