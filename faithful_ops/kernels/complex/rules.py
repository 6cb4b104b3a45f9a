"""What rules are made of.

A rule is a function on torch tensors that does what a complex op does. It reaches real tensors through
`.real`, `.imag` and `view_as_real`, comes back through `torch.complex` and `view_as_complex`, and may call
any complex op that has a rule of its own. The exporter records the real ops that it runs.

Keyword-only parameters of these names are filled in: `op`, the overload; `result_type`, the dtype of its
first result; and `apart`, true if some complex argument is held as two tensors rather than as a pair.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from faithful_ops.kernels.catalogue import Function, kernel

Parts: TypeAlias = tuple[Tensor, Tensor]
Operand: TypeAlias = Any
"""A tensor or a number, real or complex. The number may be symbolic."""

FAILS = "a complex tensor does not export"


def rule(ops: str, bound: str, fixes: str = FAILS, real_too: bool = False) -> Callable[[Function], Function]:
    """Enter a rule for the overloads that `ops` lists. Those with no namespace are ATen's.

    With `real_too` it also gets real calls in a graph that has complex values, and may return NotImplemented.
    """
    names = (name if "::" in name else f"aten::{name}" for name in ops.split())
    inputs = ("real", "complex") if real_too else ("complex",)
    return kernel(*names, family="complex", fixes=fixes, bound=bound, inputs=inputs, on_tensors=True)


def named(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, with the defaults filled in."""
    return {
        argument.name: args[i] if i < len(args) else kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(op._schema.arguments)
    }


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
    _, dtype = elementwise_dtypes(*xs, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)
    device = max((x for x in xs if isinstance(x, Tensor)), key=lambda x: x.ndim).device
    like = torch.empty((), dtype=dtype.to_real(), device=device)
    return [parts(x, like) for x in xs]


def formula(function: Callable[[Tensor, Tensor], Parts]) -> Callable[[Tensor], Tensor]:
    """The unary op that maps a + bj to the parts `function(a, b)`."""

    @functools.wraps(function, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def on_complex(z: Tensor) -> Tensor:
        return torch.complex(*function(z.real, z.imag))

    return on_complex


def axes(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    """The axes that a reduction's `dim` means: all of them, if it names none."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return [axis % x.ndim for axis in dims] if x.ndim else []


def sign(x: Tensor) -> Tensor:
    """1 or -1 by x's sign bit, which for a zero shows in its reciprocal."""
    return 1 - 2 * (x + x.reciprocal() < 0).to(x.dtype)


def is_infinite(x: Tensor) -> Tensor:
    """ONNX Runtime has no IsInf on CUDA before opset 20."""
    return x.abs() > torch.finfo(x.dtype).max


def scaled(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A finite positive s, with a / s and b / s, whose squares neither overflow nor both vanish."""
    limits = torch.finfo(a.dtype)
    s = torch.maximum(a.abs(), b.abs()).clamp(limits.tiny * limits.eps, limits.max)
    return s, a / s, b / s


def modulus(a: Tensor, b: Tensor) -> Tensor:
    s, p, q = scaled(a, b)
    return torch.where(is_infinite(a) | is_infinite(b), torch.inf, s * (p * p + q * q).sqrt())
