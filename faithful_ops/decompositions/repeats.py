"""Repeating items."""

import torch
from torch import Tensor

from faithful_ops.catalogue import decomposition


@decomposition(
    "aten::repeat_interleave.Tensor",
    family="arguments",
    fixes="`output_size` does not export",
    bound="exact",
    when=lambda call: call.output_size is not None,
)
def repeated_indices(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    assert output_size is not None
    # The index goes up by one wherever a run ends.
    ends = repeats.long().cumsum(0)
    steps = ends.new_zeros(output_size + 1).scatter_add(0, ends, torch.ones_like(ends))
    return steps[:output_size].cumsum(0).to(repeats.dtype)
