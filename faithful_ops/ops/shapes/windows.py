"""Windows whose length or step follows a size. ONNX's pools and torch's `unfold` take those only as constants."""

from typing import Any

import torch
from torch import Tensor

from faithful_ops.frontend.guards.assumptions import require
from faithful_ops.ops.symbolic import is_symbolic
from faithful_ops.registry import traced_as


def window_places(x: Tensor, count: Any, length: Any, step: Any, dilation: Any = 1) -> Tensor:
    """[count, length]: where each window's items lie."""
    starts, offsets = (torch.arange(n, device=x.device) for n in (count, length))
    return (starts * step).unsqueeze(1) + offsets * dilation


def take_windows(x: Tensor, dim: int, places: Tensor) -> Tensor:
    """The axis `dim`, which is counted from the front, becomes the two of `places`."""
    return torch.ops.aten.index(x, [*[None] * dim, places])


@traced_as(Tensor.unfold, family="arguments", when=lambda call: is_symbolic(call.size, call.step))
def _unfold(self: Tensor, dimension: int, size: Any, step: Any) -> Tensor:
    dim = range(self.ndim)[dimension]
    require((size <= self.shape[dim]) & (step > 0))
    places = window_places(self, (self.shape[dim] - size) // step + 1, size, step)
    return take_windows(self, dim, places).movedim(dim + 1, -1)
