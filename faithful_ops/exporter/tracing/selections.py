"""Selections, comparisons, distances and histograms that torch cannot trace, or only at the example's sizes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from faithful_ops.catalogue import Call
from faithful_ops.decompositions import histograms, layers
from faithful_ops.exporter.tracing.forms import traced_as
from faithful_ops.symbolic import is_dynamic


@traced_as(torch.narrow, Tensor.narrow, family="missing", when=lambda call: isinstance(call.start, Tensor))
def _narrow_from_a_tensor(input: Tensor, dim: int, start: Any, length: int) -> Tensor:
    first = torch.where(start < 0, start + input.shape[dim], start).to(input.device)
    return input.index_select(dim, first + torch.arange(length, device=input.device))


@traced_as(torch.topk, Tensor.topk, family="missing", when=lambda call: call.input.ndim == 0 and not call.rest)
def _topk_of_a_scalar(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, **rest: Any
) -> tuple[Tensor, Tensor]:
    return torch.return_types.topk((input.clone(), torch.zeros_like(input, dtype=torch.int64)))


@traced_as(torch.equal, Tensor.equal, family="missing")
def _equal(input: Tensor, other: Tensor) -> Any:
    """The answer is a symbolic boolean: the model can return it or give it to `torch.cond`, but not to `if`."""
    return input.shape == other.shape and (input == other).all().item()


@traced_as(torch.allclose, Tensor.allclose, family="missing")
def _allclose(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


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
    return layers.pdist(input, float(p))


@traced_as(
    Tensor.fill_diagonal_,
    family="missing",
    when=lambda call: call.self.ndim == 2 and is_dynamic(call.self) and not call.wrap,
)
def _fill_diagonal(self: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    self.diagonal().fill_(fill_value)
    return self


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


@traced_as(torch.combinations, family="missing", when=lambda call: call.input.ndim == 1 and call.r > 0)
def _combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """torch selects each column by the same mask, and then cannot tell that they are equally long."""
    places = torch.arange(input.shape[0], device=input.device)
    follows = places.unsqueeze(1) <= places if with_replacement else places.unsqueeze(1) < places
    ascends = torch.ones_like(places, dtype=torch.bool)
    for _ in range(r - 1):
        ascends = ascends.unsqueeze(-1) & follows
    return input[ascends.nonzero()]
