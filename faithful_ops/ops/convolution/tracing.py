"""Convolutions whose channels may be none at run time."""

from typing import Any

import torch
from torch import Tensor

from faithful_ops.frontend.guards.assumptions import require_nonzero
from faithful_ops.ops.symbolic import in_example, is_symbolic
from faithful_ops.registry import Call, traced_as


def _has_free_channels(call: Call) -> bool:
    """A free number of groups has a form of its own."""
    return is_symbolic(*call.weight.shape[:2]) and not is_symbolic(*call.args, *call.kwargs.values())


def _enter(original: Any, axis: int) -> None:
    @traced_as(original, family="guards", when=_has_free_channels)
    def convolve(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """From no input channels eager makes no output channels, and ONNX makes zeros."""
        require_nonzero(channels := weight.shape[axis])
        if in_example(channels) is None:
            # Guards see only the inputs' sizes.
            has_channels = weight.new_full((), channels, dtype=torch.int64) > 0
            one = torch.ops.faithful_ops.provided(weight.new_ones(()), has_channels, "convolution: there is no channel")
            weight = weight * one
        return original(input, weight, *args, **kwargs)


for _rank in (1, 2, 3):
    _enter(getattr(torch, f"conv{_rank}d"), axis=1)
    _enter(getattr(torch, f"conv_transpose{_rank}d"), axis=0)
