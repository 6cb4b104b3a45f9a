"""Histograms that torch traces only at the example's size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faithful_ops.ops.scatters import histograms
from faithful_ops.ops.symbolic import is_dynamic
from faithful_ops.registry import Call, traced_as


def _has_dynamic_items(call: Call) -> bool:
    """torch finds a histogram's shape by running it, which it cannot do on symbolic sizes."""
    given = (call.input, *(call.bins if isinstance(call.bins, Sequence) else [call.bins]))
    return not call.rest and is_dynamic(*given)


@traced_as(torch.histogram, Tensor.histogram, family="missing", when=_has_dynamic_items)
def _histogram(
    input: Tensor, bins: Any = 100, *, range: Any = None, weight: Any = None, density: bool = False, **rest: Any
) -> tuple[Tensor, Tensor]:
    return torch.return_types.histogram(histograms.histogram(input, bins, range=range, weight=weight, density=density))


@traced_as(torch.histogramdd, family="missing", when=_has_dynamic_items)
def _histogramdd(
    input: Tensor, bins: Any, range: Any = None, weight: Any = None, density: bool = False, **rest: Any
) -> tuple[Tensor, Sequence[Tensor]]:
    bins = [bins] * input.shape[-1] if isinstance(bins, int) else bins
    edges = bins if isinstance(bins[0], Tensor) else histograms.histogram_edges(input, bins, range=range)
    counts = histograms.histogram_between_edges(input, edges, weight=weight, density=density)
    return torch.return_types.histogramdd((counts, tuple(edges)))
