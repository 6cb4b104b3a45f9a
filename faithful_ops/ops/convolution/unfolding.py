"""`F.unfold` by slices, which copy whole rows where a Gather would take single items."""

from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.onnx.graph import op, rank_of
from faithful_ops.onnx.sizes import END, count_of, reshape, size
from faithful_ops.ops.entries import gains_without, is_floating, math_kernel
from faithful_ops.registry import Call, per_axis

_WIDEST = 32
"""Each row and each column of the window takes a node."""


def _takes_slices(call: Call) -> bool:
    is_fixed = all(isinstance(n, int) for n in (*call.kernel_size, *call.dilation, *call.padding, *call.stride))
    pays = is_fixed and max(call.kernel_size) <= _WIDEST and is_floating(call) and gains_without("Gather")(call)
    return pays or (is_fixed and rank_of(call.self) == 3)


def _shifted_copies(x: ir.Value, axis: int, width: int, gap: int, stride: int) -> ir.Value:
    """What each place of the window sees along a negative axis. The copies are joined two axes before it."""
    copies = (op.Slice(x, [k * gap], [(k + 1 - width) * gap or END], [axis], [stride]) for k in range(width))
    return op.Concat(*copies, axis=axis - 2)


@math_kernel(
    "im2col",
    fixes="without a batch it does not load; on a CPU it is several times slower than eager",
    bound="exact",
    when=_takes_slices,
)
def aten_im2col(
    self: ir.Value, kernel_size: Sequence[int], dilation: Sequence[int], padding: Sequence[int], stride: Sequence[int]
) -> ir.Value:
    """im2col(Tensor self, int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride) -> Tensor"""
    window, gaps, margins, strides = (per_axis(x, 2) for x in (kernel_size, dilation, padding, stride))
    rank = rank_of(self)
    x = op.Pad(self, ([0] * (rank - 2) + margins) * 2) if any(margins) else self
    x = op.Unsqueeze(x, [rank - 2, rank - 1])
    for axis in (-1, -2):
        x = _shifted_copies(x, axis, window[axis], gaps[axis], strides[axis])
    *batch, channels = (size(self, axis) for axis in range(rank - 2))
    return reshape(x, *batch, count_of([channels, *window]), count_of([size(x, -2), size(x, -1)]))
