"""`sd.bitwise`: operations on the bits of integers and booleans."""

from samediff.ops.bitwise import bitcast  # noqa: F401  (files may hold its op)
from samediff.ops.bitwise.logic import *
from samediff.ops.bitwise.shifts import *
