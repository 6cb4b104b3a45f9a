"""Evenly spaced values, and tensors made from sizes, where torch would fix the size or take the example's."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.onnx.graph import has_float64
from faithful_ops.ops.symbolic import has_symbolic_number, in_example, is_symbolic
from faithful_ops.registry import Call, traced_as


def _number(x: Any, dtype: torch.dtype | None, device: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x.to(device, dtype)
    kind = (
        torch.bool
        if isinstance(x, bool | torch.SymBool)
        else torch.int64
        if isinstance(x, int | torch.SymInt)
        else None
    )
    return torch.scalar_tensor(x, dtype=dtype or kind, device=device)


def _stacked(data: Any, dtype: torch.dtype | None, device: Any) -> Tensor:
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(item, dtype, device) for item in data])
    return _number(data, dtype, device)


@traced_as(torch.as_tensor, torch.asarray, family="arguments", when=has_symbolic_number)
def _as_tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    return _stacked(data, dtype, device)


@traced_as(Tensor.new_tensor, family="arguments", when=has_symbolic_number)
def _new_tensor(self: Tensor, data: Any, *, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    return _stacked(data, dtype or self.dtype, device or self.device)


def _spaced(start: Any, end: Any, steps: int, dtype: torch.dtype, device: Any) -> Tensor:
    """As in eager, the first half counts up from `start` and the second down from `end`, so that both are exact."""
    first, last, k = _number(start, dtype, device), _number(end, dtype, device), torch.arange(steps, device=device)
    gaps = torch.sym_max(steps - 1, 1)
    step = (last - first) / gaps
    return torch.where(k < torch.sym_max(steps // 2, 1), first + step * k, last - step * (gaps - k))


def _type_of(dtype: torch.dtype | None, *ends: Any) -> tuple[torch.dtype, torch.dtype]:
    """The result's type, and a wider one to compute in."""
    is_complex = any(isinstance(x, complex) or (isinstance(x, Tensor) and x.is_complex()) for x in ends)
    result = dtype or (torch.get_default_dtype().to_complex() if is_complex else torch.get_default_dtype())
    return result, torch.promote_types(result, torch.float64 if has_float64() else torch.float32)


@traced_as(torch.linspace, family="arguments", when=has_symbolic_number)
def _linspace(start: Any, end: Any, steps: int, *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    result, wide = _type_of(dtype, start, end)
    if not (result.is_floating_point or result.is_complex):
        start, end = (_number(x, result, device) for x in (start, end))
    return _spaced(start, end, steps, wide, device).to(result)


@traced_as(torch.logspace, family="arguments", when=has_symbolic_number)
def _logspace(
    start: Any, end: Any, steps: int, base: float = 10.0, *, dtype: Any = None, device: Any = None, **_: Any
) -> Tensor:
    result, wide = _type_of(dtype, start, end)
    return torch.pow(base, _spaced(start, end, steps, wide, device)).to(result)


def _is_free_grid(call: Call) -> bool:
    theta, axes = call.theta, len(call.size) - 2
    is_valid = axes in (2, 3) and theta.is_floating_point() and theta.ndim == 3
    return is_valid and is_symbolic(*call.size[2:]) and [*map(in_example, theta.shape[1:])] == [axes, axes + 1]


@traced_as(F.affine_grid, torch.affine_grid_generator, family="arguments", when=_is_free_grid)
def _affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    wide, axes = theta.to(torch.promote_types(theta.dtype, torch.float32)), len(size) - 2
    # Each column of theta is scaled by one coordinate. The first belongs to the last axis, and the last is the shift.
    terms = [wide[(slice(None), *[None] * axes)][..., column] for column in range(axes + 1)]
    for column, length in enumerate(reversed(size[2:])):
        doubled = 2 * torch.arange(length, dtype=wide.dtype, device=wide.device) - (length - 1)
        places = doubled / (torch.sym_max(length - 1, 1) if align_corners else length)
        terms[column] = terms[column] * places.view(length, *itertools.repeat(1, column + 1))
    return functools.reduce(torch.add, reversed(terms)).to(theta.dtype)
