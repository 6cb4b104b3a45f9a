"""Views, copies and indexing whose stock translations pick other items or give another shape."""

import itertools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from faithful_ops.onnx.checks import require
from faithful_ops.onnx.context import RefusedError, context, target_has
from faithful_ops.onnx.graph import BOOL, INT64, cast, const, dtype_of, op, rank_of, shape_of
from faithful_ops.onnx.sizes import Size, arange, cut, ints, reshape, scalar, size
from faithful_ops.ops.entries import arguments_kernel, missing_kernel, shorthand
from faithful_ops.ops.symbolic import in_example
from faithful_ops.registry import Call, kernel


@arguments_kernel(
    "copy",
    fixes="`src` is not broadcast to the destination's shape",
    bound="exact",
    when=lambda call: isinstance(call.src, ir.Value) and call.self.shape != call.src.shape,
    takes_half=lambda call: call.src.dtype == call.self.dtype and target_has("Expand", call.src.dtype),
)
def aten_copy(self: ir.Value, src: ir.Value, non_blocking: bool = False) -> ir.Value:
    """copy(Tensor self, Tensor src, bool non_blocking=False) -> Tensor"""
    result, spare = cast(src, dtype_of(self)), rank_of(src) - rank_of(self)
    return op.Expand(op.Squeeze(result, list(range(spare))) if spare > 0 else result, op.Shape(self))


_moves_items = shorthand(kernel, family="arguments", bound="exact", takes_half=True)


@_moves_items(
    "view_copy",
    fixes="a size of 0, in the example or at run time, is read as the input's own size",
    when=lambda call: any(not isinstance(length, int) or length == 0 for length in call.size),
)
def aten_view_copy(self: ir.Value, size: Sequence[Size]) -> ir.Value:
    """view_copy(Tensor self, SymInt[] size) -> Tensor"""
    return reshape(self, *size)


@missing_kernel(
    "prims::copy_strided",
    fixes="`index_fill` of a transposed tensor does not export",
    bound="exact",
    takes_half=True,
)
def prims_copy_strided(a: ir.Value, stride: Sequence[Size]) -> ir.Value:
    """copy_strided(Tensor a, SymInt[] stride) -> Tensor"""
    return a


def _axis_stays(call: Call) -> bool:
    """Tracing takes a length that depends on data not to be 1."""
    length = shape_of(call.self)[call.dim] if rank_of(call.self) else 1
    if isinstance(length, int):
        return length != 1
    traced = context().traced.get("self")
    return traced is not None and in_example(traced.shape[call.dim]) is None


@_moves_items(
    "squeeze.dim",
    fixes="an axis that is not of length 1 does not load, or does not run if its length depends on data",
    when=_axis_stays,
)
def aten_squeeze_dim(self: ir.Value, dim: int) -> ir.Value:
    """squeeze.dim(Tensor(a) self, int dim) -> Tensor(a)"""
    if isinstance(length := size(self, dim % rank_of(self)), int):
        return self
    rule = "squeeze: an axis whose length depends on data must not be 1, since a file's ranks are fixed"
    # An optimiser would work out the shape of a Reshape or a Slice by itself, and drop the check.
    return op.Gather(self, op.Add(arange(length), require(op.Not(op.Equal(length, const(1))), rule)), axis=dim)


@arguments_kernel(
    "nonzero",
    fixes="a scalar's result has one column, not none",
    bound="exact",
    when=lambda call: rank_of(call.self) == 0,
)
def aten_nonzero(self: ir.Value) -> ir.Value:
    """nonzero(Tensor self) -> Tensor"""
    return op.Expand(const(0), ints(op.Cast(cast(self, BOOL), to=INT64), 0))


@_moves_items(
    "diagonal diagonal_copy",
    fixes="it sums under a mask, which lets in a NaN from off the diagonal, and rounds a large integer",
)
def aten_diagonal(self: ir.Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> ir.Value:
    """diagonal(Tensor(a) self, int offset=0, int dim1=0, int dim2=1) -> Tensor(a)"""
    rank = rank_of(self)
    pair = [dim1 % rank, dim2 % rank]
    others = [axis for axis in range(rank) if axis not in pair]
    rows, columns = (ints(size(self, axis)) for axis in pair)
    down, right = const([max(-offset, 0)]), const([max(offset, 0)])
    count = op.Max(op.Min(op.Sub(rows, down), op.Sub(columns, right)), const([0]))
    places = op.Add(op.Mul(arange(count), op.Add(columns, const(1))), op.Add(op.Mul(down, columns), right))
    matrices = op.Transpose(self, perm=others + pair)
    return op.Gather(reshape(matrices, *(size(self, axis) for axis in others), op.Mul(rows, columns)), places, axis=-1)


@_moves_items(
    "split.Tensor unsafe_split.Tensor",
    fixes="with a dynamic length the pieces are a sequence, which leaves a GPU and does not load for short integers",
    when=lambda call: not (isinstance(call.split_size, int) and isinstance(shape_of(call.self)[call.dim], int)),
)
def aten_split(self: ir.Value, split_size: Size, dim: int = 0) -> list[ir.Value]:
    """split.Tensor(Tensor(a -> *) self, SymInt split_size, int dim=0) -> Tensor(a)[]"""
    counts = range(len(context().traced_results()) + 1)
    edges = [k * split_size if isinstance(split_size, int) else op.Mul(ints(split_size), const([k])) for k in counts]
    # Where a run has fewer pieces, Slice would give empty ones. This fails instead.
    is_there = op.Less(ints(edges[-2]), op.Max(ints(size(self, dim % rank_of(self))), const([1])))
    edges[-2] = op.Add(ints(edges[-2]), require(is_there, "split: the axis must give as many pieces as in the example"))
    return [cut(self, dim % rank_of(self), start, end) for start, end in itertools.pairwise(edges)]


def _mixes_a_mask(call: Call) -> bool:
    given = [index for index in call.indices if index is not None]
    return len(given) > 1 and any(index.dtype == BOOL for index in given)


@_moves_items(
    "index.Tensor",
    fixes="beside a mask, an integer index is read as a mask too, or dropped",
    when=_mixes_a_mask,
)
def aten_index(self: ir.Value, indices: Sequence[ir.Value | None]) -> ir.Value:
    """index.Tensor(Tensor self, Tensor?[] indices) -> Tensor"""
    given = [index for index in indices if index is not None]
    by_axis: list[ir.Value | None] = []
    for index in indices:
        if index is None or index.dtype != BOOL:
            by_axis.append(None if index is None else cast(index, INT64))
        else:
            by_axis += [op.Gather(op.NonZero(index), const(axis)) for axis in range(rank_of(index))]
    picked = [axis for axis, index in enumerate(by_axis) if index is not None]
    others = [axis for axis in range(rank_of(self)) if axis not in picked]
    shape = op.Shape(op.Max(*(by_axis[axis] for axis in picked)))
    places = op.Concat(*(op.Unsqueeze(op.Expand(by_axis[axis], shape), [-1]) for axis in picked), axis=-1)
    result = op.GatherND(op.Transpose(self, perm=picked + others), places)
    # The indices' axes go where the indexed ones were, if those are adjacent, and otherwise first.
    ahead = picked[0] if picked[-1] - picked[0] < len(picked) else 0
    new = max(1 if index.dtype == BOOL else rank_of(index) for index in given)
    return op.Transpose(result, perm=[*range(new, new + ahead), *range(new), *range(new + ahead, new + len(others))])


def _own_offset(storage_offset: Size | None) -> Any:
    """Where `self` starts in its storage. Without a `storage_offset`, the new view starts there too."""
    return 0 if storage_offset is None else context().traced["self"].storage_offset()


def _differs_from_its_storage(call: Call) -> bool:
    traced = context().traced.get("self")
    return traced is not None and not (traced.is_contiguous() and _own_offset(call.storage_offset) == 0)


@_moves_items(
    "as_strided",
    fixes="the strides are applied to the items in their logical order, not to the storage",
    when=_differs_from_its_storage,
)
def aten_as_strided(
    self: ir.Value,
    size: Sequence[Size],
    stride: Sequence[Size],
    storage_offset: Size | None = None,
) -> ir.Value:
    """as_strided(Tensor(a) self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None) -> Tensor(a)"""
    traced_input, own_offset = context().traced["self"], _own_offset(storage_offset)
    order = sorted(range(traced_input.ndim), key=lambda axis: -traced_input.stride()[axis])
    if not traced_input.permute(order).is_contiguous() or not isinstance(own_offset, int):
        raise RefusedError(
            "`self` is a view with gaps or repeats, and the file does not have its storage",
            "call as_strided on the tensor that it is a view of, or on `self.contiguous()`",
        )
    places = op.Sub(scalar(storage_offset or 0), const(own_offset))
    for length, step in zip(size, stride, strict=True):
        places = op.Add(op.Unsqueeze(places, [-1]), op.Mul(arange(length), scalar(step)))
    # A place before the view's start would wrap around. Past its end, Gather fails.
    places = op.Where(op.Less(places, const(0)), op.Size(self), places)
    return op.Gather(op.Reshape(op.Transpose(self, perm=order) if order else self, [-1]), places)
