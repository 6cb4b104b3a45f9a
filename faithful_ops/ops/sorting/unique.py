"""Distinct items, and runs of equal ones."""

import math

import onnx_ir as ir
import torch
from torch import Tensor

from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.graph import BOOL, DOUBLE, INT64, cast, const, dtype_of, op, rank_of, shape_of
from faithful_ops.onnx.sizes import END, arange, reshape, size
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term
from faithful_ops.ops.entries import arguments_kernel, is_floating, missing
from faithful_ops.ops.fft.parts import packed
from faithful_ops.ops.sorting.kernels import stable_order
from faithful_ops.ops.tensors import comparable, merged, previous


def _runs_of(items: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Where each run starts, each item's run, and each run's length."""
    first = op.Expand(const(True, BOOL), op.Min(op.Shape(items), const([1])))
    is_new = op.Concat(first, op.Not(op.Equal(op.Slice(items, [1], [END]), op.Slice(items, [0], [-1]))), axis=0)
    starts = op.Reshape(op.NonZero(is_new), [-1])
    runs = op.Sub(op.CumSum(op.Cast(is_new, to=INT64), const(0)), const(1))
    ends = op.Slice(op.Concat(starts, op.Shape(is_new), axis=0), [1], [END])
    return starts, runs, op.Sub(ends, starts)


@arguments_kernel(
    "unique_consecutive",
    fixes="a leading 2**31 - 1 is dropped, the inverse is flat, and floats do not export",
    bound="exact",
    when=lambda call: call.dim is None or rank_of(call.self) == 1,
)
def aten_unique_consecutive(
    self: ir.Value, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> list[ir.Value]:
    """unique_consecutive(Tensor self, bool return_inverse=False, bool return_counts=False, int? dim=None)"""
    items = op.Reshape(self if dtype_of(self).is_floating_point() else cast(self, INT64), [-1])
    starts, runs, counts = _runs_of(items)
    return [
        op.Gather(op.Reshape(self, [-1]), starts),
        reshape(runs, op.Shape(self)) if return_inverse else const([]),
        counts if return_counts else const([]),
    ]


@arguments_kernel(
    "_unique2",
    fixes="a NaN is taken to equal any number, and it does not run on a GPU",
    bound="exact",
    when=lambda call: is_floating(call) and target_suffers(Fault.UNIQUE_MISREADS_NAN),
)
def aten__unique2(
    self: ir.Value, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> list[ir.Value]:
    """_unique2(Tensor self, bool sorted=True, bool return_inverse=False, bool return_counts=False)"""
    items = op.Reshape(self, [-1])
    # Each NaN is a value of its own. They come last, in the order that they had.
    order = stable_order(items, dtype_of(self), 0, op.Shape(items))
    ordered = op.Gather(items, order)
    starts, runs, counts = _runs_of(ordered)
    return [
        op.Gather(ordered, starts),
        reshape(op.ScatterElements(runs, order, runs), op.Shape(self)) if return_inverse else const([]),
        counts if return_counts else const([]),
    ]


@arguments_kernel(
    "unique_dim",
    fixes="a NaN is taken to equal any number",
    bound="exact; slices that differ first at a NaN have it last, where eager's order is an accident of its sort",
    when=lambda call: is_floating(call) and 0 not in shape_of(call.self) and target_suffers(Fault.UNIQUE_MISREADS_NAN),
)
def aten_unique_dim(
    self: ir.Value, dim: int, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> list[ir.Value]:
    """unique_dim(Tensor self, int dim, bool sorted=True, bool return_inverse=False, bool return_counts=False)"""
    axis = dim % rank_of(self)
    slices = op.Transpose(self, perm=[axis, *(k for k in range(rank_of(self)) if k != axis)])
    items = Term.of(op.Flatten(slices), DOUBLE)
    nans = items.apply("IsNaN").to(DOUBLE)
    # A NaN sorts as an infinity followed by a 1. A last key, its own number, keeps such a slice from all others.
    keys = op.Flatten(packed([items.unless(nans > 0, math.inf).value, nans.value]))
    numbers = Term.of(op.Unsqueeze(arange(size(self, axis)), [1]), DOUBLE)
    own = numbers * nans.along("ReduceSum", [1]).apply("Min", 1)
    _, first, inverse, counts = op.Unique(op.Concat(keys, own.value, axis=1), axis=0, sorted=True)
    extras = (x if wanted else const([]) for x, wanted in ((inverse, return_inverse), (counts, return_counts)))
    return [op.Gather(self, first, axis=axis), *extras]


@missing(
    "unique_consecutive",
    bound="exact",
    fixes="`dim` does not export",
    when=lambda call: call.dim is not None and call.self.ndim > 1,
    takes_half=True,
)
def unique_consecutive_slices(
    self: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    assert dim is not None
    slices = merged(comparable(self).movedim(dim, 0), 1)
    places = torch.arange(slices.shape[0], device=self.device)
    is_new = (slices != previous(slices, 0)).any(1) | (places == 0)
    starts, runs = is_new.nonzero()[:, 0], is_new.cumsum(0) - 1
    counts = torch.zeros_like(starts).scatter_add(0, runs, torch.ones_like(runs))
    return self.index_select(dim, starts), runs, counts
