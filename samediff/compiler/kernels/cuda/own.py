"""The base of the kernels that are CUDA code of our own."""

from typing import ClassVar

import jax

from samediff.compiler.kernels.cuda.launch import Launch
from samediff.compiler.kernels.kernel import Kernel


class OwnKernel(Kernel, _registered=False):
    """A node that is one `launch`. If it `is_timed`, a rule cannot know that it is the fastest."""

    is_timed: ClassVar[bool] = False
    launch: Launch

    def lower(self, *arrays: jax.Array) -> list[jax.Array]:
        return (self.stand_in if self.site.target.emulated else self.launched)(*arrays)

    def launched(self, *arrays: jax.Array) -> list[jax.Array]:
        """What a GPU runs."""
        raise NotImplementedError

    def stand_in(self, *arrays: jax.Array) -> list[jax.Array]:
        """The same in plain JAX, which a CPU runs in its place."""
        raise NotImplementedError
