"""`sd.cnn`: convolution and pooling, channels first."""

from samediff.ops.cnn.blocks import *
from samediff.ops.cnn.convolution import *
from samediff.ops.cnn.deconvolution import *
from samediff.ops.cnn.patches import *
from samediff.ops.cnn.pooling import *
from samediff.ops.cnn.response import *
