"""`atleast_1d` and its kin on a list of tensors, which `hstack`, `vstack` and `dstack` call."""

from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.onnx.context import target_has
from faithful_ops.onnx.graph import HALF_TYPES, op, rank_of
from faithful_ops.ops.entries import shorthand
from faithful_ops.registry import kernel


def _with_new_axes(tensors: Sequence[ir.Value], *axes_by_rank: list[int]) -> list[ir.Value]:
    return [op.Unsqueeze(x, axes_by_rank[rank_of(x)]) if rank_of(x) < len(axes_by_rank) else x for x in tensors]


_on_lists = shorthand(
    kernel,
    family="rounding",
    fixes="the results are one ONNX sequence, which cannot be cast or hold bfloat16, and which not every target loads",
    bound="exact",
    when=lambda call: any(x.dtype in HALF_TYPES or not target_has("SequenceMap", x.dtype) for x in call.tensors),
    takes_half=True,
)


@_on_lists("atleast_1d.Sequence")
def aten_atleast_1d_sequence(tensors: Sequence[ir.Value]) -> list[ir.Value]:
    """atleast_1d.Sequence(Tensor[] tensors) -> Tensor[]"""
    return _with_new_axes(tensors, [0])


@_on_lists("atleast_2d.Sequence")
def aten_atleast_2d_sequence(tensors: Sequence[ir.Value]) -> list[ir.Value]:
    """atleast_2d.Sequence(Tensor[] tensors) -> Tensor[]"""
    return _with_new_axes(tensors, [0, 1], [0])


@_on_lists("atleast_3d.Sequence")
def aten_atleast_3d_sequence(tensors: Sequence[ir.Value]) -> list[ir.Value]:
    """atleast_3d.Sequence(Tensor[] tensors) -> Tensor[]"""
    return _with_new_axes(tensors, [0, 1, 2], [0, 2], [2])
