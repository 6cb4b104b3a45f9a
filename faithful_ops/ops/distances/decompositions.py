"""`pdist`, as the upper triangle of all the distances."""

import torch
from torch import Tensor

from faithful_ops.ops.pieces import missing

_BY_DIFFERENCES = 2
"""The `compute_mode` that never uses a matrix product."""


@missing("pdist _pdist_forward", bound="that of the sum over the features")
def pdist(self: Tensor, p: float = 2.0) -> Tensor:
    rows = torch.arange(self.shape[0], device=self.device)
    count = self.shape[0] * (self.shape[0] - 1) // 2
    # The result is the upper triangle. Where one of its rows ends, the next one's start is skipped.
    ends = (self.shape[0] - 1 - rows).cumsum(0)
    skipped = rows.new_zeros(count + 1).scatter_add(0, ends, rows + 2).cumsum(0)[:count]
    places = torch.arange(count, device=self.device) + skipped + 1
    return torch.ops.faithful_ops.distances(self, self, p, _BY_DIFFERENCES).flatten().gather(0, places)
