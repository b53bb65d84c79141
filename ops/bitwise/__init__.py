"""`sd.bitwise`: operations on the bits of integers and booleans."""

from samediff.ops.bitwise.logic import *
from samediff.ops.bitwise.shifts import *
