"""Norms, softmaxes and sums with the elementwise work around them, in one pass over memory."""
