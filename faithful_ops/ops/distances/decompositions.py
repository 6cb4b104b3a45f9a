"""`pdist`, as the upper triangle of all the distances, and the calls that torch traces only at the example's size."""

import torch
from torch import Tensor

from faithful_ops.ops.distances.kernels import NEVER_BY_PRODUCT
from faithful_ops.ops.entries import missing
from faithful_ops.ops.symbolic import is_dynamic
from faithful_ops.registry import traced_as


@missing("pdist _pdist_forward", bound="that of the sum over the features")
def pdist(self: Tensor, p: float = 2.0) -> Tensor:
    rows = torch.arange(self.shape[0], device=self.device)
    count = self.shape[0] * (self.shape[0] - 1) // 2
    # The result is the upper triangle. Where one of its rows ends, the next one's start is skipped.
    ends = (self.shape[0] - 1 - rows).cumsum(0)
    skipped = rows.new_zeros(count + 1).scatter_add(0, ends, rows + 2).cumsum(0)[:count]
    places = torch.arange(count, device=self.device) + skipped + 1
    return torch.ops.faithful_ops.distances(self, self, p, NEVER_BY_PRODUCT).flatten().gather(0, places)


_COMPUTE_MODES = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")


@traced_as(
    torch.cdist,
    family="missing",
    when=lambda call: is_dynamic(call.x1, call.x2) and call.compute_mode in _COMPUTE_MODES,
)
def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _COMPUTE_MODES[0]) -> Tensor:
    """torch would choose its formula once, by the example's sizes."""
    return torch.ops.faithful_ops.distances(x1, x2, float(p), _COMPUTE_MODES.index(compute_mode))


@traced_as(torch.pdist, family="missing", when=lambda call: call.input.ndim == 2 and is_dynamic(call.input))
def _pdist(input: Tensor, p: float = 2.0) -> Tensor:
    return pdist(input.to(torch.promote_types(input.dtype, torch.float32)), float(p)).to(input.dtype)
