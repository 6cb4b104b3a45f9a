"""The logarithm of a sum of exponentials."""

from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.graph import const, dtype_of, op, rank_of
from faithful_ops.onnx.target import Fault
from faithful_ops.ops.conditions import is_floating
from faithful_ops.registry import kernel


@kernel(
    "aten::logsumexp",
    family="math",
    fixes="an infinity hides a NaN",
    bound="that of the stock translation",
    when=lambda call: is_floating(call) and rank_of(call.self) and target_suffers(Fault.REDUCTIONS_SKIP_NAN),
)
def aten_logsumexp(self: ir.Value, dim: Sequence[int], keepdim: bool = False) -> ir.Value:
    """logsumexp(Tensor self, int[1] dim, bool keepdim=False) -> Tensor"""
    zero_or_nan = op.ReduceSum(op.Min(op.Abs(self), const(0, dtype_of(self))), const(dim), keepdims=keepdim)
    return op.Add(op.ReduceLogSumExp(self, const(dim), keepdims=keepdim), zero_or_nan)
