"""What the decompositions of complex ops, called rules here, are made of.

A rule reaches real tensors through `.real`, `.imag` and `view_as_real`, and comes back through `torch.complex`
and `view_as_complex`. It may call any complex op that has a rule of its own.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from faithful_ops.frontend import private
from faithful_ops.onnx.context import branches_are_cheap
from faithful_ops.onnx.graph import has_float64
from faithful_ops.ops.entries import overloads
from faithful_ops.ops.symbolic import is_dynamic
from faithful_ops.registry import Function, decomposition

Parts: TypeAlias = tuple[Tensor, Tensor]
Operand: TypeAlias = Any
"""A tensor or a number, real or complex. The number may be symbolic."""

FAILS = "a complex tensor does not export"


def rule(ops: str, bound: str, fixes: str = FAILS, real_too: bool = False) -> Callable[[Function], Function]:
    """Enter a rule for the overloads that `ops` lists.

    `real_too` is for an op that takes real tensors and belongs to complex ones all the same, as `polar` does.
    """
    inputs = ("real", "complex") if real_too else ("complex",)
    return decomposition(*overloads(ops), family="complex", fixes=fixes, bound=bound, inputs=inputs, takes_half=True)


def is_complex(x: Operand) -> bool:
    return x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex)


def parts(x: Operand, like: Tensor) -> Parts:
    """x's real and imaginary parts, in the type of the real tensor `like`. Either may have no axes."""
    re, im = (x.real, x.imag) if is_complex(x) else (x, 0.0)

    def tensor(part: Operand) -> Tensor:
        if isinstance(part, Tensor):
            return part.to(like.dtype)
        return torch.scalar_tensor(part, dtype=like.dtype, device=like.device)

    return tensor(re), tensor(im)


def operands(*xs: Operand) -> list[Parts]:
    """The parts of each operand, in the type that eager promotes them to."""
    _, dtype = private.elementwise_dtypes(*xs, type_promotion_kind=private.PromotionKind.DEFAULT)
    device = max((x for x in xs if isinstance(x, Tensor)), key=lambda x: x.ndim).device
    like = torch.empty((), dtype=dtype.to_real(), device=device)
    return [parts(x, like) for x in xs]


def formula(function: Callable[[Tensor, Tensor], Parts]) -> Callable[[Tensor], Tensor]:
    """The unary op that maps a + bj to the parts `function(a, b)`."""

    @functools.wraps(function, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def on_complex(z: Tensor) -> Tensor:
        return torch.complex(*function(z.real, z.imag))

    return on_complex


def sign(x: Tensor) -> Tensor:
    """1 or -1 by x's sign bit, which for a zero shows in its reciprocal."""
    return 1 - 2 * (x + x.reciprocal() < 0).to(x.dtype)


def is_infinite(x: Tensor) -> Tensor:
    """By a comparison, which more targets have than IsInf."""
    return x.abs() > torch.finfo(x.dtype).max


def scaled(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A finite positive s, with a / s and b / s, whose squares neither overflow nor both vanish."""
    limits = torch.finfo(a.dtype)
    s = torch.maximum(a.abs(), b.abs()).clamp(limits.tiny, limits.max)
    return s, a / s, b / s


_FEW = 4096
"""Up to so many items, time goes with the nodes. float64 needs fewer, since no square of a float32 overflows in it."""


def modulus(a: Tensor, b: Tensor) -> Tensor:
    is_few = not is_dynamic(a, b) and max(a.numel(), b.numel()) <= _FEW
    if is_few and a.dtype == torch.float32 and branches_are_cheap() and has_float64():
        x, y = a.double(), b.double()
        return torch.where(a.isinf() | b.isinf(), torch.inf, (x * x + y * y).sqrt().float())
    s, p, q = scaled(a, b)
    return torch.where(is_infinite(a) | is_infinite(b), torch.inf, s * (p * p + q * q).sqrt())
