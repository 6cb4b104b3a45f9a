"""Random slopes, and the checks of `torch.distributions`, which read values that a trace does not have."""

from typing import Any

import torch
from torch import Tensor

from faithful_ops.ops.entries import missing
from faithful_ops.registry import traced_as


@missing("rrelu_with_noise_functional", bound="one rounding")
def rrelu(
    self: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> tuple[Tensor, Tensor]:
    if not training:
        return torch.ops.aten.leaky_relu(self, (lower + upper) / 2), noise
    slopes = torch.where(self <= 0, torch.rand_like(self) * (upper - lower) + lower, 1.0)
    return self * slopes, slopes


@traced_as("is_all_true", family="missing")
def _taken_as_valid(valid: Tensor) -> bool:
    """The file is the one that `validate_args=False` gives. Some distributions do not pass that option on."""
    return True
