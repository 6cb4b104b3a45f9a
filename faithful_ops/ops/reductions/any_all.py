"""`any` and `all`."""

import onnx_ir as ir

from faithful_ops.onnx.graph import BOOL, FLOAT, cast, const, op, rank_of
from faithful_ops.ops.entries import shorthand
from faithful_ops.ops.reductions.axes import may_reduce_nothing, reduction_axes
from faithful_ops.ops.tensors import Dims
from faithful_ops.registry import Call, kernel


def _any_true(flags: ir.Value, x: ir.Value, dim: Dims, keepdim: bool) -> ir.Value:
    if dim is not None and not isinstance(dim, int) and not dim:
        return flags
    # Not every runtime takes the maximum of nothing. A float32 count may stop growing, but never wraps around to 0.
    count = op.ReduceSum(op.Cast(flags, to=FLOAT), reduction_axes(x, dim), keepdims=keepdim)
    return op.Greater(count, const(0, FLOAT))


def _stock_falls_short(call: Call) -> bool:
    x, dim = call.self, call.dim
    return dim in ([], ()) or x.dtype == ir.DataType.UINT8 or not rank_of(x) or may_reduce_nothing(x, dim)


def _as_truth_of(x: ir.Value, flags: ir.Value) -> ir.Value:
    """Eager answers a uint8 input in uint8."""
    return op.Cast(flags, to=ir.DataType.UINT8) if x.dtype == ir.DataType.UINT8 else flags


_truth_kernel = shorthand(kernel, family="arguments", bound="exact", when=_stock_falls_short)


@_truth_kernel("any any.dim any.dims", fixes="any of nothing is true, and `dim=()` reduces every axis")
def aten_any(self: ir.Value, dim: Dims = None, keepdim: bool = False) -> ir.Value:
    """any.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor"""
    return _as_truth_of(self, _any_true(cast(self, BOOL), self, dim, keepdim))


@_truth_kernel("all all.dim all.dims", fixes="all of nothing can be false, and `dim=()` reduces every axis")
def aten_all(self: ir.Value, dim: Dims = None, keepdim: bool = False) -> ir.Value:
    """all.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor"""
    return _as_truth_of(self, op.Not(_any_true(op.Not(cast(self, BOOL)), self, dim, keepdim)))
