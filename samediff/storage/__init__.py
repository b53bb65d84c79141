"""The file format of docs/file-format.md: JSON and tensors in one safetensors file."""
