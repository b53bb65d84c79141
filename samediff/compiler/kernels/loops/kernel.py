"""The node that runs a scan in one launch."""

from collections.abc import Collection, Sequence
from typing import Any, Self

import jax
from jax.sharding import PartitionSpec

from samediff.compiler.kernels.cuda.launch import require_launches
from samediff.compiler.kernels.cuda.own import OwnKernel
from samediff.compiler.kernels.formulas.values import KernelValue
from samediff.compiler.kernels.kernel import Refusal, Site
from samediff.compiler.kernels.loops.rows import RowAxes
from samediff.compiler.kernels.loops.trip import body_of
from samediff.compiler.kernels.loops.writer import write_loop
from samediff.graph import DType, Shape
from samediff.graph.attributes import Structure
from samediff.graph.effects import Effects, collecting
from samediff.graph.evaluate import evaluate_body
from samediff.graph.types import concrete
from samediff.ops.control.scan import Scan

# A shorter loop is unrolled whole, and XLA fuses it without a second compiler's wait.
FEWEST_TRIPS = 16
_MOST_TRIPS, _MOST_NODES = 2**30, 2000


class GeneratedLoop(Structure):
    """A scan's kernel, for the rows on one device."""

    def __init__(self, scan: Scan, trips: int, devices: int) -> None:
        self.scan = scan
        traced = _traced_body(scan)
        self.constants, self.body = (
            traced.consts,
            body_of(traced.jaxpr, scan.carries, scan.sequences),
        )
        self.rows = RowAxes(self.body)
        # Each device takes all rows if they do not divide.
        self.is_split = bool(self.rows.sizes) and self.rows.sizes[0] % devices == 0
        if self.is_split:
            self.rows.sizes[0] //= devices
        self.launch = write_loop(self.body, self.rows, trips, scan.reverse)
        self.outputs = [
            jax.ShapeDtypeStruct((trips,) * is_stacked + self.rows.shape(x), x.dtype)
            for is_stacked, values in enumerate([self.body.carries, self.body.stacked])
            for x in values
        ]

    @property
    def key(self) -> int:
        return id(self)

    def run(self, mesh: jax.sharding.Mesh | None, *arrays: jax.Array) -> list[jax.Array]:
        """Traces it, on the scan's operands."""

        def on_one_device(*inputs: jax.Array) -> list[jax.Array]:
            return self.launch(inputs, self.outputs)

        if mesh is None:
            return on_one_device(*arrays, *self.constants)

        def layouts(values: Sequence[KernelValue], *leading: None) -> list[PartitionSpec]:
            axes = {0: mesh.axis_names} if self.is_split else {}
            return [PartitionSpec(*leading, *map(axes.get, self.rows.numbers(x))) for x in values]  # type: ignore[arg-type]

        body = self.body
        results: list[jax.Array] = jax.shard_map(
            on_one_device,
            mesh=mesh,
            in_specs=(*layouts(body.carries), *layouts(body.slices, None), *layouts(body.fixed)),
            out_specs=layouts(body.carries) + layouts(body.stacked, None),
            check_vma=False,
        )(*arrays, *self.constants)
        return results


class LoopKernel(OwnKernel, _registered=False):
    """`Scan`, on the same inputs. Its gradient is another scan, which is selected for by itself."""

    op_name = "loop_kernel"
    implements, title, switch = Scan, "a kernel generated for the loop", "loop_kernel"
    loop: GeneratedLoop

    @classmethod
    def replacing(cls, op: Scan, site: Site) -> Self:
        require_launches(site)
        if not FEWEST_TRIPS <= (trips := op.length or 0) <= _MOST_TRIPS:
            raise Refusal(f"it takes from {FEWEST_TRIPS} to {_MOST_TRIPS:,} trips")
        if len(op.body.ops) > _MOST_NODES or any(each.bodies for each in op.body.ops):
            raise Refusal(f"the body holds a loop, a branch, a map, or over {_MOST_NODES:,} nodes")
        loop = GeneratedLoop(op, trips, site.target.devices)
        return cls.node(*op.args, loop=loop, launch=loop.launch, site=site)

    def description(self) -> str:
        return f"{self.title}, in {self.launch.blocks} × {self.launch.threads} threads"

    def static_inputs(self) -> Collection[int]:
        return self.loop.scan.static_inputs()

    def launched(self, *arrays: jax.Array) -> list[jax.Array]:
        return self.loop.run(self.site.target.mesh, *arrays[1:])

    def stand_in(self, *arrays: jax.Array) -> list[jax.Array]:
        return list(self.loop.scan.lower(*arrays))

    def calculate_output_data_types(self, input_types: Sequence[DType]) -> list[DType]:
        return [y.dtype for y in self.loop.scan.outputs]

    def calculate_output_shape(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        return [y.shape for y in self.loop.scan.outputs]


def _traced_body(scan: Scan) -> Any:
    """The body as JAX traces it."""
    types = [jax.ShapeDtypeStruct(concrete(x.shape), x.dtype) for x in scan.body.inputs]

    def run(*arrays: jax.Array) -> list[jax.Array]:
        with collecting(effects := Effects(jax.numpy.zeros(2, "int64"))):
            results = evaluate_body(scan.body, *arrays)
        if effects.messages:
            raise Refusal("the body checks its indices or values")
        return results

    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        return jax.make_jaxpr(run)(*types)
