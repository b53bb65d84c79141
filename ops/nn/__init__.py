"""`sd.nn`: activations, normalisation and the other parts of neural networks."""

from samediff.ops.nn.activations import *
from samediff.ops.nn.attention import *
from samediff.ops.nn.dense import *
from samediff.ops.nn.dropping import *
from samediff.ops.nn.normalization import *
from samediff.ops.nn.quantization import *
from samediff.ops.nn.rotary import *
from samediff.ops.nn.softmaxes import *
