"""Making complex tensors, and casts to and from them."""

from typing import Any

import torch
from torch import Tensor

from faithful_ops.frontend.nodes import named_arguments
from faithful_ops.onnx.context import RefusedError, context
from faithful_ops.ops.complex.rules import Operand, is_complex, parts, rule
from faithful_ops.ops.symbolic import is_dynamic
from faithful_ops.registry import traced_as


@rule("_to_copy prims::convert_element_type", bound="exact", fixes="casts to and from complex types are wrong")
def convert(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result_type = context().result_dtype
    if result_type == self.dtype:
        return self
    if not result_type.is_complex:
        return self != 0 if result_type == torch.bool else self.real.to(result_type)
    dtype = result_type.to_real()
    if self.is_complex():
        return torch.complex(self.real.to(dtype), self.imag.to(dtype))
    return torch.complex(self.to(dtype), torch.zeros_like(self, dtype=dtype))


@rule("copy", bound="exact")
def copy(self: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    return src.to(self.dtype).expand(self.shape)


@rule("view.dtype", bound="exact")
def reinterpret(self: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == self.dtype:
        return self
    if dtype.to_real() != self.dtype.to_real():
        raise RefusedError(f"dtype {dtype} would reread the bits of {self.dtype}", "convert the values with .to()")
    if self.is_complex():
        return torch.view_as_real(self).reshape(*self.shape[:-1], 2 * self.shape[-1])
    return torch.view_as_complex(self.reshape(*self.shape[:-1], self.shape[-1] // 2, 2))


@rule(
    """
    zeros ones full empty.memory_format empty_strided empty_permuted scalar_tensor zero
    zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty new_empty_strided
    """,
    bound="exact",
    fixes="a complex dtype is dropped, or gives a file that does not load",
)
def filled(*args: Any, **kwargs: Any) -> Tensor:
    op = context().op
    result_type = context().result_dtype
    arguments = named_arguments(op, args, kwargs)
    value = arguments.get("fill_value", arguments.get("s", int("ones" in op.name())))
    like = arguments.get("self")
    size = arguments.get("size", () if like is None else like.shape)
    device = arguments.get("device") or (None if like is None else like.device)
    re, im = (value.real, value.imag) if is_complex(value) else (value, 0)

    def full(part: Operand) -> Tensor:
        return torch.scalar_tensor(part, dtype=result_type.to_real(), device=device).expand(size)

    return torch.complex(full(re), full(im)) if result_type.is_complex else full(re)


@rule("eye eye.m", bound="exact")
def eye(*sizes: int, device: torch.device | None = None, **kwargs: Any) -> Tensor:
    rows, columns = (torch.arange(size, device=device) for size in (sizes[0], sizes[-1]))
    return (rows.unsqueeze(1) == columns).to(context().result_dtype)


@rule(
    " ".join(
        f"{name}{overload}"
        for name in ("linspace", "logspace")
        for overload in ("", ".Tensor_Tensor", ".Tensor_Scalar", ".Scalar_Tensor")
    ),
    bound="2 ULP of the larger end, before logspace's power",
)
def spaced(start: Operand, end: Operand, steps: int, base: float = 10.0, **kwargs: Any) -> Tensor:
    k = torch.arange(steps, device=kwargs.get("device")).to(context().result_dtype.to_real())
    last = torch.full_like(k, steps - 1)

    def line(first: Tensor, final: Tensor) -> Tensor:
        step = (final - first) / last.clamp(min=1)
        return torch.where(2 * k > last, final - step * (last - k), first + step * k)

    points = torch.complex(*map(line, parts(start, k), parts(end, k)))
    return base**points if "logspace" in context().op.name() else points


@rule(
    "polar",
    bound="that of the real sine and cosine",
    fixes="arguments of different shapes do not export",
    real_too=True,
)
def polar(abs: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(abs * angle.cos(), abs * angle.sin())


@rule("rand rand_like randn randn_like", bound="eager's distribution, not its values")
def random(shape: Any, **kwargs: Any) -> Tensor:
    result_type = context().result_dtype
    device = kwargs.get("device") or getattr(shape, "device", None)
    size, normal = list(getattr(shape, "shape", shape)), "randn" in context().op.name()
    draw = torch.randn if normal else torch.rand
    if not result_type.is_complex:
        return draw(size, dtype=result_type, device=device)
    pair = draw([*size, 2], dtype=result_type.to_real(), device=device)
    return torch.view_as_complex(pair * 0.5**0.5 if normal else pair)


@traced_as(torch.complex, family="complex", when=lambda call: is_dynamic(call.real) and is_dynamic(call.imag))
def _complex(real: Tensor, imag: Tensor) -> Tensor:
    """The two parts are put side by side, which does not broadcast."""
    return torch.complex(*torch.broadcast_tensors(real, imag))
