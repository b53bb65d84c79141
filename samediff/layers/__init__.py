"""`sd.layers`: layers that own their weights, which are named `<name>/kernel` and so on."""

from samediff.layers.attention import *
from samediff.layers.basic import *
from samediff.layers.normalization import *
from samediff.layers.recurrent import *
