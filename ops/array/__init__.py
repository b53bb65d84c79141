"""`sd.array`: making, reshaping, joining and indexing arrays."""

from samediff.ops.array.conversion import *
from samediff.ops.array.creation import *
from samediff.ops.array.diagonals import *
from samediff.ops.array.filtering import *
from samediff.ops.array.grids import *
from samediff.ops.array.indexing import *
from samediff.ops.array.joining import *
from samediff.ops.array.scattering import *
from samediff.ops.array.selection import *
from samediff.ops.array.sequences import *
from samediff.ops.array.shapes import *
from samediff.ops.array.sizes import *
from samediff.ops.array.slicing import *
from samediff.ops.array.sorting import *
