"""Random slopes."""

from typing import Any

import torch
from torch import Tensor

from faithful_ops.ops.pieces import missing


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
