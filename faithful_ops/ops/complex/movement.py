"""Ops that move values about: they act on each part alike, or on the pair with its axes kept clear of the last."""

from typing import Any

import torch
from torch import Tensor

from faithful_ops.frontend import private
from faithful_ops.frontend.nodes import named_arguments
from faithful_ops.onnx.context import context
from faithful_ops.ops.complex.rules import is_complex, rule
from faithful_ops.ops.shapes.padding import circular_pad, grown_and_cropped
from faithful_ops.ops.tensors import axes_of

aten = torch.ops.aten

# The arguments that hold values, where others hold indices, masks or sizes.
_VALUES = ("self", "a", "b", "input", "other", "tensors", "src", "source", "values", "value", "fill_value", "weight")


def _part(x: Any, index: int, dtype: torch.dtype) -> Any:
    if isinstance(x, list | tuple):
        return [_part(item, index, dtype) for item in x]
    if is_complex(x):
        x = x.imag if index else x.real
    elif index and x is not None:
        x = torch.zeros_like(x, dtype=dtype) if isinstance(x, Tensor) else 0.0
    return x.to(dtype) if isinstance(x, Tensor) else x


@rule(
    """
    t t_copy flatten.using_ints unflatten.int unbind.int unbind_copy.int unfold unfold_copy tile
    diagonal diagonal_copy diag_embed block_diag tril triu as_strided as_strided_copy select_scatter
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    repeat_interleave.self_int channel_shuffle col2im embedding index_put _unsafe_index_put index_copy
    index_fill.int_Scalar index_fill.int_Tensor masked_fill.Scalar masked_fill.Tensor masked_scatter
    fill.Scalar fill.Tensor where.self where.Scalar where.ScalarSelf where.ScalarOther neg trace
    prims::broadcast_in_dim prims::transpose prims::reshape prims::where prims::neg
    """,
    bound="that of the real op",
)
def on_each_part(*args: Any, **kwargs: Any) -> Any:
    return each_part(context().op, context().result_dtype, *args, **kwargs)


def each_part(op: Any, result: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    """Call `op` on the real parts and on the imaginary ones. `result` is the complex type that it gives."""
    arguments, dtype = named_arguments(op, args, kwargs), result.to_real()
    re, im = (
        op(**{name: _part(x, index, dtype) if name in _VALUES else x for name, x in arguments.items()})
        for index in (0, 1)
    )
    return private.tree_map(torch.complex, re, im)


def _beside_the_pair(name: str, x: Any, op: Any, rank: int) -> Any:
    """An argument of `op`, as it must be for a tensor with one more axis at the end."""
    if name in ("dim", "dim0", "dim1"):
        return x % (rank + (op in (aten.unsqueeze.default, aten.unsqueeze_copy.default, aten.stack.default)))
    if name == "dims":
        return [axis % rank for axis in x] + [rank] * (op is not aten.flip.default)
    if name in ("size", "shape", "repeats"):
        return [*x, 1 if name == "repeats" else 2]
    if name == "pad":
        return [0, 0, *x]
    return private.tree_map_only(Tensor, torch.view_as_real, x) if name in _VALUES else x


@rule(
    """
    view _unsafe_view view_copy reshape expand expand_copy broadcast_to repeat unsqueeze unsqueeze_copy permute
    permute_copy transpose.int transpose_copy.int flip select.int select_copy.int slice.Tensor slice_copy.Tensor
    narrow narrow_copy split.Tensor unsafe_split.Tensor split_with_sizes split_with_sizes_copy index_select
    slice_scatter stack constant_pad_nd
    """,
    bound="exact",
)
def on_the_pair(*args: Any, **kwargs: Any) -> Any:
    return _on_the_pair(context().op, context().result_dtype, *args, **kwargs)


def _on_the_pair(op: Any, result: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    arguments = named_arguments(op, args, kwargs)
    values = private.tree_leaves([x for name, x in arguments.items() if name in _VALUES])
    alike = all(x.dtype == result and x.ndim if isinstance(x, Tensor) else x == 0 for x in values)
    if context().apart or not alike or isinstance(arguments.get("value"), complex):
        return each_part(op, result, *args, **kwargs)
    pairs = op(**{name: _beside_the_pair(name, x, op, values[0].ndim) for name, x in arguments.items()})
    return private.tree_map(torch.view_as_complex, pairs)


@rule("cat prims::cat", bound="exact", fixes="real and complex tensors cannot be mixed")
def concatenate(tensors: list[Tensor], dim: int = 0) -> Tensor:
    # Eager lets an empty vector stand among tensors of any rank.
    result_type = context().result_dtype
    rank = max(x.ndim for x in tensors)
    kept = [x for x in tensors if x.ndim == rank and not (isinstance(x.shape[0], int) and x.shape == (0,))]
    if len(kept) < 2:
        return (kept or tensors)[0].to(result_type)
    return _on_the_pair(aten.cat.default, result_type, kept, dim)


@rule("squeeze squeeze.dim squeeze.dims squeeze_copy squeeze_copy.dim squeeze_copy.dims prims::squeeze", bound="exact")
def squeeze(self: Tensor, dim: int | list[int] | None = None) -> Tensor:
    chosen = [] if dim == [] else axes_of(self, dim)
    ones = [axis for axis in chosen if isinstance(self.shape[axis], int) and self.shape[axis] == 1]
    return self.reshape([size for axis, size in enumerate(self.shape) if axis not in ones])


@rule("pad", bound="exact")
def pad(self: Tensor, pad: list[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """ONNX's Pad crops before it reflects or replicates, where eager crops after."""
    if mode == "constant":
        return aten.constant_pad_nd(self, pad, value or 0)
    if mode == "circular":
        return circular_pad(self, pad, mode)
    grow, crop = grown_and_cropped(pad)
    self = each_part(aten.pad.default, self.dtype, self, grow, mode)
    return aten.constant_pad_nd(self, crop) if crop else self


@rule("alias alias_copy clone contiguous detach lift_fresh_copy resolve_conj resolve_neg prims::view_of", bound="exact")
def unchanged(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return self


@rule("conj _conj conj_physical _conj_physical prims::conj prims::conj_physical", bound="exact")
def conjugate(self: Tensor) -> Tensor:
    return torch.complex(self.real, -self.imag)


@rule("_neg_view", bound="exact", fixes="the imaginary part of a conjugate does not export", real_too=True)
def negated_view(self: Tensor) -> Tensor:
    return -self
