"""Repeating items."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from faithful_ops.onnx.context import target_has
from faithful_ops.onnx.graph import op, rank_of, shape_of
from faithful_ops.onnx.sizes import Size, ints, reshape
from faithful_ops.ops.entries import arguments_decomposition, arguments_kernel
from faithful_ops.ops.symbolic import is_dynamic
from faithful_ops.registry import traced_as


@arguments_decomposition(
    "repeat_interleave.Tensor",
    fixes="`output_size` does not export",
    bound="exact",
    when=lambda call: call.output_size is not None,
)
def repeated_indices(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    assert output_size is not None
    # The index goes up by one wherever a run ends.
    ends = repeats.long().cumsum(0)
    steps = ends.new_zeros(output_size + 1).scatter_add(0, ends, torch.ones_like(ends))
    return steps[:output_size].cumsum(0).to(repeats.dtype)


@traced_as(
    torch.repeat_interleave,
    Tensor.repeat_interleave,
    family="arguments",
    when=lambda call: is_dynamic(call.repeats) and call.repeats.ndim == 1,
)
def _repeat_interleave(input: Tensor, repeats: Tensor, dim: int | None = None, *, output_size: Any = None) -> Tensor:
    """A single count stands for every item."""
    x, axis = (input.flatten(), 0) if dim is None else (input, dim)
    # A broadcast would make tracing take the two lengths for one.
    given = repeats.new_full((), repeats.shape[0], dtype=torch.int64)
    fits, rule = (given == 1) | (given == x.shape[axis]), "repeat_interleave: repeats must have one count for each item"
    places = torch.ops.faithful_ops.provided(torch.arange(x.shape[axis], device=repeats.device), fits, rule)
    counts = repeats.index_select(0, places * (given != 1))
    # Given the total, the indices come from our own decomposition, which also takes no items at all.
    total: Any = counts.sum().item() if output_size is None else output_size
    torch._check(total >= 0)
    return x.index_select(axis, torch.repeat_interleave(counts, output_size=total))


@arguments_kernel(
    "repeat_interleave.self_int",
    fixes="a symbolic `repeats` is applied to the wrong axis, and a dynamic size of 0 does not run",
    bound="exact",
    when=lambda call: not (isinstance(call.repeats, int) and shape_of(call.self).is_static()),
    takes_half=lambda call: target_has("Expand", call.self.dtype),
)
def aten_repeat_interleave_self_int(self: ir.Value, repeats: Size, dim: int | None = None, **hint: Any) -> ir.Value:
    """repeat_interleave.self_int(Tensor self, SymInt repeats, int? dim=None, *, SymInt? output_size=None) -> Tensor"""
    if dim is None:
        return op.Reshape(op.Expand(op.Unsqueeze(self, [-1]), ints(repeats)), [-1])
    axis, rank = dim % rank_of(self), rank_of(self)
    copies = op.Expand(op.Unsqueeze(self, [axis + 1]), ints(repeats, *[1] * (rank - axis - 1)))
    return reshape(copies, op.Mul(op.Shape(self), ints(*(repeats if k == axis else 1 for k in range(rank)))))
