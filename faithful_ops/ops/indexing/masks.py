"""Writing through a boolean mask that stands behind a slice, or beside another index."""

from collections.abc import Sequence

import torch
from torch import Tensor

from faithful_ops.ops.entries import SUMS, missing
from faithful_ops.ops.symbolic import is_symbolic
from faithful_ops.registry import Call

Indices = Sequence[Tensor | None]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _mixes_a_mask(call: Call) -> bool:
    return len(call.indices) > 1 and any(_is_mask(x) and x.ndim for x in call.indices)


def _filled(self: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor | None:
    """One Where, if every selected place gets the same values. Then no size depends on the mask."""
    after = self.ndim - axis - mask.ndim
    if values.ndim > after:
        place = values.ndim - after - 1
        if is_symbolic(values.shape[place]) or values.shape[place] != 1:
            return None
        values = values.reshape(*values.shape[:place], *[1] * mask.ndim, *values.shape[place + 1 :])
        values = values[(0,) * (values.ndim - self.ndim)] if values.ndim > self.ndim else values
    return torch.where(mask.bool()[(..., *[None] * after)], self + values if accumulate else values, self)


@missing("index_put _unsafe_index_put", bound=SUMS, when=_mixes_a_mask, takes_half=True)
def index_put_with_a_mask(self: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    values, given = values.to(self.dtype), [(axis, x) for axis, x in enumerate(indices) if x is not None]
    if len(given) == 1 and (result := _filled(self, *given[0], values, accumulate)) is not None:
        return result
    places: list[Tensor | None] = []
    for index in indices:
        if index is not None and _is_mask(index):
            found = index.nonzero()
            places += [found.select(1, axis) for axis in range(index.ndim)]
        else:
            places.append(index)
    return torch.ops.aten.index_put(self, places, values, accumulate)
