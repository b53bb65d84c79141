"""One program for many sizes: arrays are padded to the largest, and the true sizes are inputs."""

from samediff.compiler.padding import (  # noqa: F401
    branches,
    control,
    derivatives,
    indexing,
    joining,
    reductions,
    reshapes,
    windows,
)
