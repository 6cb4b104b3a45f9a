"""Running totals along an axis."""

import onnx_ir as ir

from faithful_ops.catalogue import kernel
from faithful_ops.ops.building.graph import DOUBLE, rank_of, size
from faithful_ops.ops.building.real import Real, evaluate
from faithful_ops.ops.building.scans import running_totals
from faithful_ops.ops.elementwise.exponentials import stable_logaddexp


@kernel(
    "aten::logcumsumexp",
    family="math",
    fixes="all prefixes are scaled by the largest item of the whole axis, so the early ones underflow to -inf",
    bound="log2(n) roundings in float64, at the size of the largest term",
)
def aten_logcumsumexp(self: ir.Value, dim: int) -> ir.Value:
    """logcumsumexp(Tensor self, int dim) -> Tensor"""
    if not rank_of(self):
        return self
    axis = dim % rank_of(self)

    def add(a: ir.Value, b: ir.Value) -> ir.Value:
        return stable_logaddexp(Real(a, DOUBLE), Real(b, DOUBLE)).value

    def scan(x: Real) -> Real:
        return Real(running_totals("logcumsumexp", add, x.value, axis, size(self, axis), DOUBLE), DOUBLE)

    return evaluate(scan, self, in_float64=True)
