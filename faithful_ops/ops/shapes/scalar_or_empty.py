"""Tensors with no axes, in calls that eager takes as if they had one, and tensors with no items."""

from typing import Any

import torch
from torch import Tensor

from faithful_ops.onnx.context import context
from faithful_ops.ops.entries import missing
from faithful_ops.ops.tensors import is_empty
from faithful_ops.registry import Call, traced_as


def _has_scalar_mask(call: Call) -> bool:
    """torch reads such a mask as a Python bool, which a trace does not have."""
    return isinstance(call.index, Tensor) and call.index.ndim == 0 and call.index.dtype == torch.bool


@traced_as(Tensor.__getitem__, family="missing", when=_has_scalar_mask)
def _selected(self: Tensor, index: Tensor) -> Tensor:
    return self.unsqueeze(0)[index.unsqueeze(0)]


@traced_as(
    Tensor.__setitem__,
    family="missing",
    when=lambda call: _has_scalar_mask(call) and not isinstance(call.value, Tensor),
)
def _fill(self: Tensor, index: Tensor, value: Any) -> None:
    self.masked_fill_(index, value)


@traced_as(torch.flip, Tensor.flip, family="missing", when=lambda call: call.input.ndim == 0)
def _flipped(input: Tensor, *axes: Any, dims: Any = None) -> Tensor:
    return input.clone()


def _enter_spread(*originals: Any) -> None:
    @traced_as(*originals, family="missing", when=lambda call: call.input.ndim == 0 and type(call.dim) is int)
    def spread(input: Tensor, dim: int, *args: Any, **kwargs: Any) -> Tensor:
        return originals[0](input.unsqueeze(0), dim, *args, **kwargs).view(())


_enter_spread(torch.var, Tensor.var)
_enter_spread(torch.std, Tensor.std)


@traced_as(torch.topk, Tensor.topk, family="missing", when=lambda call: call.input.ndim == 0 and not call.rest)
def _topk_of_a_scalar(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, **rest: Any
) -> tuple[Tensor, Tensor]:
    return torch.return_types.topk((input.clone(), torch.zeros_like(input, dtype=torch.int64)))


@missing(
    "cat im2col pixel_shuffle pixel_unshuffle",
    bound="exact",
    fixes="an empty input does not export, or does not load",
    when=lambda call: all(map(is_empty, call.self if isinstance(call.self, list | tuple) else [call.self])),
    takes_half=True,
)
def of_nothing(self: Any, *args: Any, **kwargs: Any) -> Tensor:
    (result,) = context().traced_results()
    return torch.zeros(result.shape, dtype=result.dtype, device=result.device)


@missing("prims::view_of", bound="exact", fixes="a squeeze of no axes does not export", takes_half=True)
def view_of(a: Tensor) -> Tensor:
    return a
