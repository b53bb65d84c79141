"""Kernels in CUDA C++, compiled at run time and launched by XLA."""
