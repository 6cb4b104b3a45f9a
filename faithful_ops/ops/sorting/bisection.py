"""Binary search, for all the values at once."""

from collections.abc import Sequence

import onnx_ir as ir
import torch

from faithful_ops.onnx.control_flow import iterate
from faithful_ops.onnx.graph import INT64, const, op
from faithful_ops.onnx.sizes import scalar, size
from faithful_ops.ops.entries import missing_kernel
from faithful_ops.ops.scans.doubling import doublings
from faithful_ops.registry import own_op


@own_op(
    "bisect(Tensor table, Tensor values, bool right) -> Tensor",
    eager=lambda table, values, right: torch.searchsorted(table.contiguous(), values.contiguous(), right=right),
)
def _traced_bisect(table: torch.Tensor, values: torch.Tensor, right: bool) -> torch.Tensor:
    return values.new_empty(values.shape, dtype=torch.int64)


@missing_kernel("faithful_ops::bisect", fixes="ONNX has no search", bound="exact")
def bisect(table: ir.Value, values: ir.Value, right: bool) -> ir.Value:
    """searchsorted along the last axis, for two tensors of one type and rank.

    It probes the items that eager probes, so the two also agree on a table that has a NaN or is not sorted.
    """
    length = size(table, -1)
    last = op.Sub(scalar(length), const(1))

    def halve(low: ir.Value, high: ir.Value) -> Sequence[ir.Value]:
        middle = op.Min(op.Div(op.Add(low, high), const(2)), last)
        probe = op.GatherElements(table, middle, axis=-1)
        down = op.Cast((op.Greater if right else op.GreaterOrEqual)(probe, values), to=INT64)
        # Products select faster than Where does.
        above = op.Add(middle, const(1))
        return op.Add(above, op.Mul(down, op.Sub(low, above))), op.Add(high, op.Mul(down, op.Sub(middle, high)))

    low, high = (op.Expand(scalar(end), op.Shape(values)) for end in (0, length))
    if isinstance(length, int):
        for _ in range(length.bit_length()):
            low, high = halve(low, high)
        return high
    passes = doublings(op.Add(length, const(1)))
    return iterate("bisect", passes, lambda _, *ends: (None, *halve(*ends)), (low, INT64), (high, INT64))[1]
