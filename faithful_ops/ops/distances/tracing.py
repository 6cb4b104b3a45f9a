"""Distances that torch traces only at the example's size."""

import torch
from torch import Tensor

from faithful_ops.ops.distances.decompositions import pdist
from faithful_ops.ops.symbolic import is_dynamic
from faithful_ops.registry import traced_as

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
