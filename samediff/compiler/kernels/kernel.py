"""Kernel: an implementation of an op. It sees plain arrays, even in a map or on many devices."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from samediff.compiler.target import Target
from samediff.graph import DType, DynamicCustomOp, Gradients, SDVariable, Shape
from samediff.graph.attributes import OpSpec, Structure
from samediff.graph.context import deriving
from samediff.graph.rewrite import Variables
from samediff.graph.types import HostArray
from samediff.ops.linear import KeepsDType

Batched = Callable[..., list[jax.Array]]


class Refusal(Exception):
    """A kernel does not take a node. The message says why."""


@dataclass(frozen=True)
class Site(Structure):
    """Where a node runs.

    Attributes:
        in_engine: Whether what follows from the weights alone will be computed only once.
        is_mapped: Whether it may be under `jax.vmap`.
        gradients: The inputs whose gradients the program takes.
        constant: Gives a variable's value if that is the same in every run.
    """

    target: Target
    in_engine: bool
    is_mapped: bool
    gradients: frozenset[int]
    constant: Callable[[SDVariable], HostArray | None] = field(compare=False)

    @property
    def key(self) -> Hashable:
        return self


class Kernel(KeepsDType, _registered=False):
    """A node that stands in for another after differentiation, so it needs one gradient at most.

    Its first `differentiable` inputs are the other node's. Every input, and the output, has the
    batch as its first axis; in the inputs after those, that axis may have size 1 instead.
    """

    implements: ClassVar[type[DynamicCustomOp]]
    title: ClassVar[str]  # for the inspector
    switch: ClassVar[str]  # the name that turns it off in `disabled_passes`
    differentiable: ClassVar[int] = 0  # 0 if it has no backward pass
    only_in_engines: ClassVar[bool] = False
    pinned = True  # the host, where constants fold, cannot run it
    site: Site

    @classmethod
    def gather(cls, outputs: Variables, site: Site) -> Variables:
        """For a kernel that runs several nodes: `outputs` with each such group as one."""
        return outputs

    @classmethod
    def replacing(cls, op: Any, site: Site) -> Self:
        """The node that computes what `op` does. Raises `Refusal` if there is none."""
        raise NotImplementedError

    def run(self, *arrays: jax.Array) -> jax.Array:
        """The computation for the rows on one device. JAX's gradient of it is the backward pass."""
        raise NotImplementedError

    def description(self) -> str:
        """What runs the node."""
        return self.title

    def lower(self, *arrays: jax.Array) -> list[jax.Array]:
        return self._on_any_rows(lambda *xs: [self.run(*xs)], max(self.differentiable, 1))(*arrays)

    def do_diff(self, gradients: Sequence[SDVariable]) -> Gradients:
        if not self.site.is_mapped:
            return super().do_diff(gradients)
        return _MappedGradient.node(*gradients, *self.args, kernel=self.spec).outputs

    def _on_any_rows(self, function: Batched, whole_inputs: int) -> Batched:
        if self.site.target.mesh is not None:
            function = _on_each_shard(function, self.site.target.mesh)
        return _with_maps_as_rows(function, whole_inputs) if self.site.is_mapped else function


class _MappedGradient(DynamicCustomOp, _registered=False):
    """A kernel's backward pass in a map, where it cannot share the forward pass's run."""

    op_name = "kernel_gradient"
    pinned = True
    kernel: OpSpec

    @functools.cached_property
    def forward(self) -> Any:
        with deriving(self.sd, self.name, self.location):
            return self.kernel.op_class.node(*self.args[1:], **self.kernel.attributes)

    @property
    def _count(self) -> int:
        return cast(type[Kernel], self.kernel.op_class).differentiable

    def lower(self, *arrays: jax.Array) -> list[jax.Array]:
        def backward(g: jax.Array, *xs: jax.Array) -> list[jax.Array]:
            varied, fixed = xs[: self._count], xs[self._count :]
            return list(jax.vjp(lambda *v: self.forward.run(*v, *fixed), *varied)[1](g))

        results: list[jax.Array] = self.forward._on_any_rows(backward, 1 + self._count)(*arrays)
        return results

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> Sequence[DType]:
        return input_types[1 : 1 + self._count]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> Sequence[Shape]:
        return input_shapes[1 : 1 + self._count]


def _on_each_shard(function: Batched, mesh: jax.sharding.Mesh) -> Batched:
    """XLA cannot split a kernel over devices. Each takes all of a batch that they do not divide."""

    def sharded(*arrays: jax.Array) -> list[jax.Array]:
        batch, whole = len(arrays[0]), PartitionSpec()
        rows = whole if batch % mesh.size else PartitionSpec(mesh.axis_names)
        specs = tuple(rows if len(x) == batch else whole for x in arrays)
        run: Batched = jax.shard_map(
            function, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False
        )
        return run(*arrays)

    return sharded


def _with_maps_as_rows(function: Batched, whole_inputs: int) -> Batched:
    """Under `jax.vmap`, runs once on a larger batch. The first inputs must have every row."""
    mappable = jax.custom_batching.custom_vmap(function)

    @mappable.def_vmap
    def merge(count: int, is_mapped: Sequence[bool], *arrays: jax.Array) -> Any:
        batch = arrays[0].shape[is_mapped[0]]

        def as_rows(i: int, x: jax.Array) -> jax.Array:
            if i >= whole_inputs and not is_mapped[i] and len(x) == 1:
                return x
            rest = x.shape[1 + is_mapped[i] :]
            return jnp.broadcast_to(x, (count, batch, *rest)).reshape(count * batch, *rest)

        results = mappable(*map(as_rows, range(len(arrays)), arrays))
        return [y.reshape(count, batch, *y.shape[1:]) for y in results], [True] * len(results)

    return cast(Batched, mappable)
