"""Broadcasting one tensor against the shape that another has at run time."""

import onnx_ir as ir

from faithful_ops.catalogue import kernel
from faithful_ops.context import target_has
from faithful_ops.ops.building.graph import ints, op, rank_of, size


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
