"""Softmax in float64."""

import onnx_ir as ir

from faithful_ops.onnx.graph import DOUBLE, cast, op, rank_of
from faithful_ops.onnx.terms import Term
from faithful_ops.ops.entries import arguments_kernel
from faithful_ops.ops.reductions.axes import asked_type, reduction_axes, sum_along, widens_to_float64


@arguments_kernel(
    "softmax.int special_softmax",
    fixes="a float64 `dtype` is applied after a float32 softmax",
    bound="that of the sum",
    when=lambda call: widens_to_float64(call.self, call.dtype) and rank_of(call.self),
)
def aten_softmax(self: ir.Value, dim: int, dtype: int | None = None) -> ir.Value:
    """softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor"""
    return op.Softmax(cast(self, DOUBLE), axis=dim)


@arguments_kernel(
    "log_softmax.int special_log_softmax",
    fixes="a float64 `dtype` is applied after a float32 softmax; in float64, the rest of a row with a NaN is finite",
    bound="that of the sum",
    when=lambda call: asked_type(call.self, call.dtype) == DOUBLE,
)
def aten_log_softmax(self: ir.Value, dim: int, dtype: int | None = None) -> ir.Value:
    """log_softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor"""
    axes, x = reduction_axes(self, dim), Term.of(self, DOUBLE)
    shifted = x - x.along("ReduceMax", axes)
    return (shifted - sum_along(shifted.apply("Exp"), axes, keepdim=True).apply("Log")).value
