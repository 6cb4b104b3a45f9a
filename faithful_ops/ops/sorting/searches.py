"""Finding values among sorted ones, by a binary search for all the values at once."""

from collections.abc import Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from faithful_ops.onnx.control_flow import iterate
from faithful_ops.onnx.graph import INT64, const, op
from faithful_ops.onnx.sizes import scalar, size
from faithful_ops.ops.entries import missing, missing_kernel
from faithful_ops.ops.scans.doubling import doublings
from faithful_ops.ops.symbolic import is_symbolic
from faithful_ops.ops.tensors import comparable, extreme, is_empty, merged, without_nan
from faithful_ops.registry import own_op


@own_op(
    "bisect(Tensor table, Tensor values, bool right) -> Tensor",
    eager=lambda table, values, right: torch.searchsorted(table.contiguous(), values.contiguous(), right=right),
)
def _traced_bisect(table: Tensor, values: Tensor, right: bool) -> Tensor:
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


def _in_one_type(a: Tensor, b: Tensor | float) -> tuple[Tensor, Tensor]:
    dtype = torch.result_type(a, b)
    b = b if isinstance(b, Tensor) else torch.scalar_tensor(b, dtype=dtype, device=a.device)
    return comparable(a.to(dtype)), comparable(b.to(dtype))


@missing("searchsorted.Tensor searchsorted.Scalar", bound="exact", takes_half=True)
def searchsorted(
    sorted_sequence: Tensor,
    self: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    table, values = _in_one_type(sorted_sequence, self)
    table = table if sorter is None else table.gather(-1, sorter)
    places = torch.ops.faithful_ops.bisect(table, merged(values, table.ndim - 1), right or side == "right")
    return places.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


@missing(
    "bucketize.Tensor bucketize.Scalar",
    bound="exact",
    fixes="the number of boundaries is fixed at the example's, and an input with no axes does not export",
    takes_half=True,
)
def bucketize(self: Tensor | float, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    return searchsorted(boundaries, self, out_int32=out_int32, right=right)


_FEW = 10
"""PyTorch compares every item with every test element if there are fewer of those than this."""


@missing(
    "isin.Tensor_Tensor",
    bound="exact",
    fixes="with many test elements it does not export, or takes memory for every pair",
    when=lambda call: is_symbolic(n := call.test_elements.numel()) or n >= _FEW,
    takes_half=True,
)
def isin(elements: Tensor, test_elements: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    if is_empty(elements):
        return torch.zeros_like(elements, dtype=torch.bool)
    values, tests = _in_one_type(elements, test_elements.flatten())
    # One more item gives a value beyond the last a place to look at, even if there are no test elements.
    table = torch.cat([without_nan(tests), tests.new_full((1,), extreme(tests.dtype, largest=True))]).sort().values
    places = torch.searchsorted(table, values.flatten())
    nearest = table.gather(0, places.clamp(max=tests.shape[0]))
    present = (tests == tests).sum()  # The NaNs come last, and equal nothing.
    found = ((nearest == values.flatten()) & (places < present)).reshape(values.shape)
    return ~found if invert else found
