"""Histograms in one or more dimensions. An item's bin is found by a search among the edges."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faithful_ops.ops.entries import missing
from faithful_ops.ops.symbolic import is_dynamic
from faithful_ops.ops.tensors import along
from faithful_ops.registry import Call, traced_as

_Range = Sequence[float] | None
_BOUND = "counts are exact for the edges, which are within 2 ULP of the range's ends; weights add up as in a sum"


def _even_edges(column: Tensor, bins: int, ends: _Range) -> Tensor:
    if ends:
        low, high = (column.new_full((), end) for end in ends)
    else:
        beyond = column.new_full((1,), torch.inf)
        low, high = torch.cat([column, beyond]).amin(0), torch.cat([column, -beyond]).amax(0)
        low, high = torch.where(low > high, 0.0, low), torch.where(low > high, 1.0, high)  # It has no items.
    margin = (low == high).to(low.dtype) / 2
    low, high = low - margin, high + margin
    # As linspace does, each half is measured from its own end.
    steps, width = torch.arange(bins + 1, device=column.device).to(low.dtype), (high - low) / bins
    return torch.where(steps < (bins + 1) // 2, low + width * steps, high - width * (bins - steps))


@missing("_histogramdd_bin_edges", bound=_BOUND)
def histogram_edges(self: Tensor, bins: Sequence[int], *, range: _Range = None, **weighting: Any) -> list[Tensor]:
    return [
        _even_edges(self[..., axis].flatten(), count, range and range[2 * axis : 2 * axis + 2])
        for axis, count in enumerate(bins)
    ]


@missing("_histogramdd_from_bin_tensors", bound=_BOUND)
def histogram_between_edges(
    self: Tensor, bins: Sequence[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Tensor:
    shape = [edges.shape[0] - 1 for edges in bins]
    cells = self.new_zeros((math.prod(self.shape[:-1]),), dtype=torch.int64)
    inside = torch.ones_like(cells, dtype=torch.bool)
    for axis, edges in enumerate(bins):
        column = self[..., axis].flatten()
        inside = inside & (column >= edges[0]) & (column <= edges[-1])
        cells = cells * shape[axis] + torch.searchsorted(edges[1:-1], column, right=True)
    amounts = inside.long() if weight is None else torch.where(inside, weight.flatten(), 0.0)
    totals = amounts.new_zeros((math.prod(shape),)).scatter_add(0, cells, amounts).to(self.dtype).reshape(shape)
    if density:
        totals = totals / totals.sum()
        for axis, edges in enumerate(bins):
            totals = totals / along(edges[1:] - edges[:-1], axis, len(bins))
    return totals


@missing("_histogramdd_from_bin_cts", bound=_BOUND)
def histogram_of_even_bins(self: Tensor, bins: Sequence[int], *, range: _Range = None, **weighting: Any) -> Tensor:
    return histogram_between_edges(self, histogram_edges(self, bins, range=range), **weighting)


@missing("histogram.bin_ct histogram.bins_tensor", bound=_BOUND)
def histogram(
    self: Tensor, bins: Tensor | int = 100, *, range: _Range = None, **weighting: Any
) -> tuple[Tensor, Tensor]:
    edges = bins if isinstance(bins, Tensor) else _even_edges(self.flatten(), bins, range)
    return histogram_between_edges(self.unsqueeze(-1), [edges], **weighting), edges


def _has_dynamic_items(call: Call) -> bool:
    """torch finds a histogram's shape by running it, which it cannot do on symbolic sizes."""
    given = (call.input, *(call.bins if isinstance(call.bins, Sequence) else [call.bins]))
    return not call.rest and is_dynamic(*given)


@traced_as(torch.histogram, Tensor.histogram, family="missing", when=_has_dynamic_items)
def _histogram(
    input: Tensor, bins: Any = 100, *, range: Any = None, weight: Any = None, density: bool = False, **rest: Any
) -> tuple[Tensor, Tensor]:
    return torch.return_types.histogram(histogram(input, bins, range=range, weight=weight, density=density))


@traced_as(torch.histogramdd, family="missing", when=_has_dynamic_items)
def _histogramdd(
    input: Tensor, bins: Any, range: Any = None, weight: Any = None, density: bool = False, **rest: Any
) -> tuple[Tensor, Sequence[Tensor]]:
    bins = [bins] * input.shape[-1] if isinstance(bins, int) else bins
    edges = bins if isinstance(bins[0], Tensor) else histogram_edges(input, bins, range=range)
    counts = histogram_between_edges(input, edges, weight=weight, density=density)
    return torch.return_types.histogramdd((counts, tuple(edges)))
