"""Ops that expand their arguments to a common shape. If the example's shapes are equal, torch records no expansion."""

from collections.abc import Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from faithful_ops.onnx.context import target_has
from faithful_ops.onnx.graph import op, rank_of, shape_of
from faithful_ops.onnx.sizes import Size, ints, size
from faithful_ops.ops.entries import arguments_decomposition, arguments_kernel
from faithful_ops.ops.symbolic import is_dynamic
from faithful_ops.registry import own_op

_FIXES = "a dynamic axis that is as long as the other argument's in the example is never broadcast"


def _common_shape(self: Tensor, other: Tensor, keep: int | None) -> torch.Size:
    return torch.broadcast_shapes(self.shape, [1 if axis == keep else n for axis, n in enumerate(other.shape)])


@own_op(
    "broadcast(Tensor self, Tensor other, int? keep) -> Tensor",
    eager=lambda self, other, keep: self.expand(_common_shape(self, other, keep)).clone(),
)
def _traced_broadcast(self: Tensor, other: Tensor, keep: int | None) -> Tensor:
    return self.new_empty(_common_shape(self, other, keep))


def broadcast(x: Tensor, other: Tensor, keep: int | None = None) -> Tensor:
    """x, broadcast against the shape that `other` has at run time, less its axis `keep`."""
    return torch.ops.faithful_ops.broadcast(x, other, keep)


@arguments_decomposition(
    "broadcast_tensors",
    fixes=_FIXES,
    bound="exact",
    when=lambda call: sum(map(is_dynamic, call.tensors)) > 1,
    takes_half=True,
)
def broadcast_together(tensors: Sequence[Tensor]) -> list[Tensor]:
    first = tensors[0]
    for other in tensors[1:]:
        first = broadcast(first, other)
    return [first, *(broadcast(x, first) for x in tensors[1:])]


@arguments_decomposition(
    "cosine_similarity",
    fixes=_FIXES,
    bound="that of the two norms and the sum",
    when=lambda call: is_dynamic(call.x1) and is_dynamic(call.x2) and call.x1.dtype == call.x2.dtype,
)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    a, b = (x / torch.linalg.vector_norm(x, 2, dim, True).clamp_min(eps) for x in broadcast_together((x1, x2)))
    return (a * b).sum(dim)


def _type_of_sum(x: Tensor) -> torch.dtype:
    """The traced nodes that follow a write through `expand` were typed for the result of a sum."""
    return x.dtype if x.is_floating_point() or x.is_complex() else torch.int64


@arguments_decomposition(
    "faithful_ops::written_back",
    fixes="a write through `expand` is added up once for each place that shares the item",
    bound="exact",
    inputs=("real", "complex"),
)
def written_back(base: Tensor, written: Tensor, dims: Sequence[int]) -> Tensor:
    """`written` began as `base`, broadcast along `dims`. Each item takes the first of its copies that has changed."""
    changed = ((written != base) & ((written == written) | (base == base))).float()
    for dim in dims:
        first = changed.argmax(dim, keepdim=True)
        written, changed = written.gather(dim, first), changed.gather(dim, first)
    return written.reshape(base.shape).to(_type_of_sum(base))


@own_op("written_back(Tensor base, Tensor written, int[] dims) -> Tensor", eager=written_back)
def _traced_written_back(base: Tensor, written: Tensor, dims: Sequence[int]) -> Tensor:
    return base.new_empty(base.shape, dtype=_type_of_sum(base))


@arguments_kernel(
    "faithful_ops::broadcast",
    fixes="ATen's `expand` takes sizes, and tracing confuses those that are equal in the example",
    bound="exact",
    takes_half=lambda call: target_has("Expand", call.self.dtype),
)
def broadcast_against(self: ir.Value, other: ir.Value, keep: int | None) -> ir.Value:
    """broadcast(Tensor self, Tensor other, int? keep) -> Tensor"""
    if keep is None:
        return op.Expand(self, op.Shape(other))
    return op.Expand(self, ints(*(1 if axis == keep else size(other, axis) for axis in range(rank_of(other)))))


@arguments_kernel(
    "prims::broadcast_in_dim",
    fixes="a dynamic size of 0 does not run, as in `std` with `keepdim`",
    bound="exact",
    when=lambda call: isinstance(call.a, ir.Value) and not shape_of(call.a).is_static(),
    takes_half=lambda call: target_has("Expand", call.a.dtype),
)
def prims_broadcast_in_dim(a: ir.Value, shape: Sequence[Size], broadcast_dimensions: Sequence[int]) -> ir.Value:
    """broadcast_in_dim(Tensor(a) a, SymInt[] shape, int[] broadcast_dimensions) -> Tensor(a)"""
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return op.Expand(op.Unsqueeze(a, added) if added else a, ints(*shape))
