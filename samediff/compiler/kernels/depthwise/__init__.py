"""Depthwise convolution, which has no work for matrix units, and so little for cuDNN to gain."""
