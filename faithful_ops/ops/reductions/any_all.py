"""`any` and `all`."""

import onnx_ir as ir

from faithful_ops.onnx.graph import BOOL, FLOAT, cast, const, op, rank_of, shape_of
from faithful_ops.ops.reductions.axes import reduction_axes
from faithful_ops.ops.tensors import Dims, axes_of
from faithful_ops.registry import kernel


def _any_true(flags: ir.Value, x: ir.Value, dim: Dims, keepdim: bool) -> ir.Value:
    if dim is not None and not isinstance(dim, int) and not dim:
        return flags
    # Not every runtime takes the maximum of nothing. A float32 count may stop growing, but never wraps around to 0.
    count = op.ReduceSum(op.Cast(flags, to=FLOAT), reduction_axes(x, dim), keepdims=keepdim)
    return op.Greater(count, const(0, FLOAT))


def _truth_is_plain(x: ir.Value, dim: Dims) -> bool:
    filled = all(isinstance(n := shape_of(x)[axis], int) and n for axis in axes_of(x, dim))
    return dim not in ([], ()) and x.dtype != ir.DataType.UINT8 and rank_of(x) > 0 and filled


def _as_truth_of(x: ir.Value, flags: ir.Value) -> ir.Value:
    """Eager answers a uint8 input in uint8."""
    return op.Cast(flags, to=ir.DataType.UINT8) if x.dtype == ir.DataType.UINT8 else flags


@kernel(
    "aten::any",
    "aten::any.dim",
    "aten::any.dims",
    family="arguments",
    fixes="any of nothing is true, and `dim=()` reduces every axis",
    bound="exact",
    when=lambda call: not _truth_is_plain(call.self, call.dim),
)
def aten_any(self: ir.Value, dim: Dims = None, keepdim: bool = False) -> ir.Value:
    """any.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor"""
    return _as_truth_of(self, _any_true(cast(self, BOOL), self, dim, keepdim))


@kernel(
    "aten::all",
    "aten::all.dim",
    "aten::all.dims",
    family="arguments",
    fixes="all of nothing can be false, and `dim=()` reduces every axis",
    bound="exact",
    when=lambda call: not _truth_is_plain(call.self, call.dim),
)
def aten_all(self: ir.Value, dim: Dims = None, keepdim: bool = False) -> ir.Value:
    """all.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor"""
    return _as_truth_of(self, op.Not(_any_true(op.Not(cast(self, BOOL)), self, dim, keepdim)))
