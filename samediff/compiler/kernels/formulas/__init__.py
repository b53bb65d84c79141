"""Nodes as C++ formulas for single elements, from which kernels are generated."""
