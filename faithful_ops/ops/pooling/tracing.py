"""Pools that torch traces with their sizes as plain numbers."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.ops.pooling.adaptive import adaptive_maximum
from faithful_ops.ops.symbolic import has_symbolic_number, is_dynamic, is_symbolic
from faithful_ops.registry import Call, traced_as


@traced_as(
    F.max_pool1d,
    torch.max_pool1d,
    family="arguments",
    when=lambda call: is_dynamic(call.input) and not has_symbolic_number(call),
)
def _max_pool1d(input: Tensor, *args: Any, return_indices: bool = False, **options: Any) -> Tensor:
    """The spelling with no indices reads the sizes as plain numbers. Indices that nothing reads are not computed."""
    options = {name: value for name, value in options.items() if value is not None}
    return torch.max_pool1d_with_indices(input, *args, **options)[0]


def _output_sizes(x: Tensor, output_size: Any, axes: int) -> list[int]:
    sizes = output_size if isinstance(output_size, Sequence) else [output_size] * axes
    return [own if size is None else size for size, own in zip(sizes, x.shape[-axes:], strict=True)]


@traced_as(torch.adaptive_avg_pool1d, family="arguments", when=has_symbolic_number)
def _adaptive_average(input: Tensor, output_size: Any) -> Tensor:
    """Unlike that for two axes, the schema says `int`."""
    return F.adaptive_avg_pool2d(input.unsqueeze(-2), (1, _output_sizes(input, output_size, 1)[0])).squeeze(-2)


@traced_as(
    F.interpolate,
    family="arguments",
    when=lambda call: call.options.get("mode") == "area" and call.input.ndim == 3 and is_dynamic(call.input),
)
def _area(input: Tensor, size: Any = None, scale_factor: Any = None, **options: Any) -> Tensor:
    """Along one axis it calls `adaptive_avg_pool1d`, out of our reach."""
    size, scale_factor = (x if x is None else [1, *_output_sizes(input, x, 1)] for x in (size, scale_factor))
    return F.interpolate(input.unsqueeze(2), size, scale_factor, **options).squeeze(2)


def _enter_adaptive_maximum(axes: int, plain: Any, with_indices: Any) -> None:
    """The schemas say `int`, which would fix an output size that follows the input's."""

    def is_free(call: Call) -> bool:
        return is_dynamic(call.input) and is_symbolic(*_output_sizes(call.input, call.output_size, axes))

    @traced_as(with_indices, family="arguments", when=is_free)
    def both(input: Tensor, output_size: Any, return_indices: bool = False) -> tuple[Tensor, Tensor]:
        return adaptive_maximum(input, _output_sizes(input, output_size, axes))

    @traced_as(plain, family="arguments", when=is_free)
    def values(input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
        return both(input, output_size)[0]


_enter_adaptive_maximum(1, F.adaptive_max_pool1d, F.adaptive_max_pool1d_with_indices)
_enter_adaptive_maximum(2, F.adaptive_max_pool2d, F.adaptive_max_pool2d_with_indices)
_enter_adaptive_maximum(3, F.adaptive_max_pool3d, F.adaptive_max_pool3d_with_indices)
