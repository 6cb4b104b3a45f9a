"""FFTs with a length `n` or `s`. torch cuts or pads the input only if the example's own length is another."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faithful_ops.ops.symbolic import is_dynamic, is_symbolic
from faithful_ops.registry import traced_as


def _fitted(x: Tensor, lengths: Sequence[int], axes: Sequence[int], is_half_spectrum: bool) -> Tensor:
    """x at the lengths that the transform takes, by one padding, which cuts where it is negative."""
    after: list[Any] = [0] * x.ndim
    for i, (length, axis) in enumerate(zip(lengths, axes, strict=False)):
        if is_symbolic(length) or (length > 0 and is_symbolic(x.shape[axis])):
            after[axis] = (length // 2 + 1 if is_half_spectrum and i == len(axes) - 1 else length) - x.shape[axis]
    return torch.constant_pad_nd(x, [n for count in reversed(after) for n in (0, count)]) if is_symbolic(*after) else x


def _enter(name: str, is_half_spectrum: bool) -> None:
    one, two, many = (getattr(torch.fft, f"{name}{ending}") for ending in ("", "2", "n"))

    @traced_as(one, family="fft", when=lambda call: call.n is not None and is_dynamic(call.input))
    def along_one(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        assert n is not None
        return one(_fitted(input, [n], [dim], is_half_spectrum), n, dim, norm)

    def along_several(original: Callable[..., Tensor], default: Sequence[int] | None) -> None:
        @traced_as(original, family="fft", when=lambda call: call.s is not None and is_dynamic(call.input))
        def transform(input: Tensor, s: Any = None, dim: Any = default, norm: str | None = None) -> Tensor:
            lengths = s if isinstance(s, Sequence) else [s]
            axes = range(-len(lengths), 0) if dim is None else dim if isinstance(dim, Sequence) else [dim]
            return original(_fitted(input, lengths, axes, is_half_spectrum), s, dim, norm)

    along_several(two, (-2, -1))
    along_several(many, None)


for _name in ("fft", "ifft", "rfft", "ihfft", "irfft", "hfft"):
    _enter(_name, is_half_spectrum=_name in ("irfft", "hfft"))
