"""`sd.cnn`: convolution and pooling, channels first."""

from samediff.ops.cnn.convolution import *
from samediff.ops.cnn.pooling import *
