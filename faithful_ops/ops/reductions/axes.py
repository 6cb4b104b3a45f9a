"""What all reductions share: the axes that `dim` means, and the number of items on them."""

from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.onnx.graph import DOUBLE, const, op, rank_of, shape_of
from faithful_ops.onnx.terms import Term

Dims = int | Sequence[int] | None


def reduction_axes(x: ir.Value, dim: int | Sequence[int] | None) -> ir.Value | None:
    """None stands for all of them. PyTorch lets a scalar be reduced over axis 0, and ONNX does not."""
    axes = [dim] if isinstance(dim, int) else dim
    return const(axes) if axes and rank_of(x) else None


def reduced_axes(x: ir.Value, dim: Dims) -> list[int]:
    axes = [dim] if isinstance(dim, int) else dim or range(rank_of(x))
    return [axis % rank_of(x) for axis in axes] if rank_of(x) else []


def may_reduce_nothing(x: ir.Value, dim: Dims) -> bool:
    """A length is zero, or is known only at run time."""
    lengths = (shape_of(x)[axis] for axis in reduced_axes(x, dim))
    return any(not isinstance(length, int) or length == 0 for length in lengths)


def item_count(x: ir.Value, dim: Dims, dtype: ir.DataType) -> Term:
    return Term.of(op.ReduceProd(op.Gather(op.Shape(x), const(reduced_axes(x, dim))), keepdims=0), dtype)


def sum_along(x: Term, axes: ir.Value | None, keepdim: bool) -> Term:
    return x.along("ReduceSum", axes, keepdims=keepdim)


def widens_to_float64(x: ir.Value, dtype: int | None) -> bool:
    return dtype == DOUBLE and x.dtype != DOUBLE
