"""`sd.rnn`: recurrent cells, and layers that run them over sequences [time, batch, features]."""

from samediff.ops.rnn import origin  # noqa: F401  (files may hold its op)
from samediff.ops.rnn.cells import *
from samediff.ops.rnn.sequences import *
