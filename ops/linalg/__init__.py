"""`sd.linalg`: products and linear algebra."""

from samediff.ops.linalg.products import *
