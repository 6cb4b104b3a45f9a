"""Convolutions whose channels may be none at run time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faithful_ops.frontend.guards.assumptions import require_nonzero
from faithful_ops.ops.symbolic import in_example, is_symbolic
from faithful_ops.registry import traced_as


def _with_channels(original: Any, axis: int) -> Callable[..., Tensor]:
    def convolve(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """From no input channels eager makes no output channels, and ONNX makes zeros."""
        require_nonzero(channels := weight.shape[axis])
        if in_example(channels) is None:
            # Guards see only the inputs' sizes.
            has_channels = weight.new_full((), channels, dtype=torch.int64) > 0
            one = torch.ops.faithful_ops.provided(weight.new_ones(()), has_channels, "convolution: there is no channel")
            weight = weight * one
        return original(input, weight, *args, **kwargs)

    return convolve


for _axis, _originals in enumerate(
    [
        (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
        (torch.conv1d, torch.conv2d, torch.conv3d),
    ]
):
    for _original in _originals:
        traced_as(_original, family="guards", when=lambda call: is_symbolic(*call.weight.shape[:2]))(
            _with_channels(_original, _axis)
        )
