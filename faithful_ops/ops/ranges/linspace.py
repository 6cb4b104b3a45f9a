"""`linspace`, `logspace` and tensors made from sizes, where torch would fix a size or keep a fraction."""

from typing import Any

import torch
from torch import Tensor

from faithful_ops.onnx.graph import has_float64
from faithful_ops.ops.entries import arguments_decomposition
from faithful_ops.ops.symbolic import has_symbolic_number
from faithful_ops.registry import Call, traced_as


@traced_as(torch.as_tensor, torch.asarray, family="arguments", when=has_symbolic_number)
def _as_tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    if isinstance(data, list | tuple):
        return torch.stack([_as_tensor(item, dtype, device) for item in data])
    if isinstance(data, Tensor):
        return data.to(device, dtype)
    is_bool, is_int = isinstance(data, bool | torch.SymBool), isinstance(data, int | torch.SymInt)
    kind = torch.bool if is_bool else torch.int64 if is_int else None
    return torch.scalar_tensor(data, dtype=dtype or kind, device=device)


@traced_as(Tensor.new_tensor, family="arguments", when=has_symbolic_number)
def _new_tensor(self: Tensor, data: Any, *, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    return _as_tensor(data, dtype or self.dtype, device or self.device)


def _spaced(start: Any, end: Any, steps: int, dtype: torch.dtype, device: Any) -> Tensor:
    """As in eager, the first half counts up from `start` and the second down from `end`, so that both are exact."""
    first, last = _as_tensor(start, dtype, device), _as_tensor(end, dtype, device)
    k, gaps = torch.arange(steps, device=device), torch.sym_max(steps - 1, 1)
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
        start, end = (_as_tensor(x, result, device) for x in (start, end))
    return _spaced(start, end, steps, wide, device).to(result)


@traced_as(torch.logspace, family="arguments", when=has_symbolic_number)
def _logspace(
    start: Any, end: Any, steps: int, base: float = 10.0, *, dtype: Any = None, device: Any = None, **_: Any
) -> Tensor:
    result, wide = _type_of(dtype, start, end)
    return torch.pow(base, _spaced(start, end, steps, wide, device)).to(result)


def _has_a_fraction_to_drop(call: Call) -> bool:
    dtype = call.options.get("dtype")
    is_integer = dtype is not None and not (dtype.is_floating_point or dtype.is_complex)
    return is_integer and any(isinstance(end, float) for end in (call.start, call.end))


@arguments_decomposition(
    "linspace.Tensor_Scalar linspace.Scalar_Tensor",
    fixes="beside a tensor, a float end of an integer range is not truncated first",
    bound="that of linspace",
    when=_has_a_fraction_to_drop,
)
def integer_linspace(start: Tensor | float, end: Tensor | float, steps: int, **options: Any) -> Tensor:
    start, end = (x.to(options["dtype"]) if isinstance(x, Tensor) else int(x) for x in (start, end))
    return torch.linspace(start, end, steps, **options)
