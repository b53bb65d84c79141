"""`sd.loss`: losses. Each takes the prediction first, then the target."""

from samediff.ops.loss.classification import *
from samediff.ops.loss.regression import *
from samediff.ops.loss.sequences import *

GROUPS_NODES = True
