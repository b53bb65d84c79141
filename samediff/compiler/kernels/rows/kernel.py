"""The node that runs a group of row-wise nodes in one launch."""

from typing import Self

import jax

from samediff.compiler.kernels.cuda.launch import require_launches
from samediff.compiler.kernels.kernel import Refusal, Site
from samediff.compiler.kernels.regions import RegionKernel
from samediff.compiler.kernels.rows.grouping import RowWork, gather_rows
from samediff.compiler.kernels.rows.matrix import Matrix, Per
from samediff.compiler.kernels.rows.writer import write_rows
from samediff.graph import SDVariable
from samediff.graph.rewrite import Variables
from samediff.graph.types import at_least_float32


class RowKernel(RegionKernel, _registered=False):
    """`RowWork`. On several devices, each takes its share of them."""

    op_name = "row_kernel"
    implements, title, switch = RowWork, "a kernel generated for the rows", "row_kernel"
    matrix: Matrix

    @classmethod
    def gather(cls, outputs: Variables, site: Site) -> Variables:
        return gather_rows(outputs, site)

    @classmethod
    def replacing(cls, op: RowWork, site: Site) -> Self:
        require_launches(site)
        rows, rest = divmod(op.matrix.rows, site.target.devices)
        if rest:
            raise Refusal("the devices do not divide the rows")
        return cls.running(op, *write_rows(op.body, op.matrix, rows, site.target.cores), site)

    def results(self, *arrays: jax.Array) -> list[jax.Array]:
        role, width = self.matrix.role, self.matrix.width
        rows = self.matrix.rows // self.site.target.devices

        def type_of(y: SDVariable) -> jax.ShapeDtypeStruct:
            if role(y) is Per.COLUMN:
                return jax.ShapeDtypeStruct((self.launch.blocks, width), at_least_float32(y.dtype))
            return jax.ShapeDtypeStruct((rows, width if role(y) is Per.CELL else 1), y.dtype)

        has_rows = [role(x) in (Per.CELL, Per.ROW) for x in self.args]
        pairs = zip(arrays, has_rows, strict=True)
        inputs = [x.reshape(self.matrix.rows if each else 1, -1) for x, each in pairs]
        found = self.launch_on_shards(inputs, has_rows, list(map(type_of, self.outputs)))
        return [
            array.sum(0) if role(y) is Per.COLUMN else array
            for array, y in zip(found, self.outputs, strict=True)
        ]
