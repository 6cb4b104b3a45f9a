"""What the kernels of reductions share: their `dim` and `dtype` arguments, and the number of items that they take."""

import onnx_ir as ir

from faithful_ops.onnx.graph import DOUBLE, const, dtype_of, op, rank_of, shape_of
from faithful_ops.onnx.terms import Term
from faithful_ops.ops.tensors import Dims, axes_of


def reduction_axes(x: ir.Value, dim: Dims) -> ir.Value | None:
    """None stands for all of them. PyTorch lets a scalar be reduced over axis 0, and ONNX does not."""
    axes = [dim] if isinstance(dim, int) else dim
    return const(axes) if axes and rank_of(x) else None


def may_reduce_nothing(x: ir.Value, dim: Dims) -> bool:
    """A length is zero, or is known only at run time."""
    lengths = (shape_of(x)[axis] for axis in axes_of(x, dim))
    return any(not isinstance(length, int) or length == 0 for length in lengths)


def item_count(x: ir.Value, dim: Dims, dtype: ir.DataType) -> Term:
    return Term.of(op.ReduceProd(op.Gather(op.Shape(x), const(axes_of(x, dim))), keepdims=0), dtype)


def sum_along(x: Term, axes: ir.Value | None, keepdim: bool) -> Term:
    return x.along("ReduceSum", axes, keepdims=keepdim)


def widens_to_float64(x: ir.Value, dtype: int | None) -> bool:
    return dtype == DOUBLE and x.dtype != DOUBLE


def asked_type(x: ir.Value, dtype: int | None) -> ir.DataType:
    """The type that a `dtype` argument asks for, or else x's own."""
    return ir.DataType(dtype) if dtype and dtype > 0 else dtype_of(x)
