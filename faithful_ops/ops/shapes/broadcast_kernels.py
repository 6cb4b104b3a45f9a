"""Broadcasting to a shape that is known only at run time."""

from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.onnx.context import target_has
from faithful_ops.onnx.graph import op, rank_of, shape_of
from faithful_ops.onnx.sizes import Size, ints, size
from faithful_ops.registry import kernel


@kernel(
    "faithful_ops::broadcast",
    family="arguments",
    fixes="ATen's `expand` takes sizes, and tracing confuses those that are equal in the example",
    bound="exact",
    takes_half=lambda call: target_has("Expand", call.self.dtype),
)
def broadcast_against(self: ir.Value, other: ir.Value, keep: int | None) -> ir.Value:
    """broadcast(Tensor self, Tensor other, int? keep) -> Tensor"""
    if keep is None:
        return op.Expand(self, op.Shape(other))
    return op.Expand(self, ints(*(1 if axis == keep else size(other, axis) for axis in range(rank_of(other)))))


@kernel(
    "prims::broadcast_in_dim",
    family="arguments",
    fixes="a dynamic size of 0 does not run, as in `std` with `keepdim`",
    bound="exact",
    when=lambda call: isinstance(call.a, ir.Value) and not shape_of(call.a).is_static(),
    takes_half=lambda call: target_has("Expand", call.a.dtype),
)
def prims_broadcast_in_dim(a: ir.Value, shape: Sequence[Size], broadcast_dimensions: Sequence[int]) -> ir.Value:
    """broadcast_in_dim(Tensor(a) a, SymInt[] shape, int[] broadcast_dimensions) -> Tensor(a)"""
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return op.Expand(op.Unsqueeze(a, added) if added else a, ints(*shape))
