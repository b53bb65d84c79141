"""`sd.math`: elementwise functions, comparisons and reductions."""

from samediff.ops.math import integrals  # noqa: F401  (files may hold its ops)
from samediff.ops.math.arithmetic import *
from samediff.ops.math.comparison import *
from samediff.ops.math.cumulative import *
from samediff.ops.math.distances import *
from samediff.ops.math.reductions import *
from samediff.ops.math.segments import *
from samediff.ops.math.special import *
from samediff.ops.math.statistics import *
from samediff.ops.math.trigonometry import *
from samediff.ops.math.unary import *
