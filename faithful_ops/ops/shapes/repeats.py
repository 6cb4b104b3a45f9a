"""Repeating items."""

import torch
from torch import Tensor

from faithful_ops.ops.shapes.odd_shapes import grown_and_cropped
from faithful_ops.ops.symbolic import is_symbolic
from faithful_ops.registry import decomposition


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


@decomposition(
    "aten::pad",
    family="arguments",
    fixes="replicate padding does not run at a size where its negative part crops the whole axis",
    bound="exact",
    when=lambda call: call.mode == "replicate" and bool(grown_and_cropped(call.pad)[1]) and not is_symbolic(*call.pad),
    takes_half=True,
)
def replicate_then_crop(self: Tensor, pad: list[int], mode: str = "constant", value: float | None = None) -> Tensor:
    grow, crop = grown_and_cropped(pad)
    return torch.constant_pad_nd(torch.ops.aten.pad(self, grow, mode), crop)
