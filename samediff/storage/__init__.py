"""The file format, which docs/file-format.md specifies: JSON and tensors in one safetensors file."""
