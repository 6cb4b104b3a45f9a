"""Losses whose torch functions cannot be traced, because they read the values of tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.registry import traced_as

_REDUCTIONS = ("none", "mean", "sum")
"""In the order of the numbers that ATen has for them."""


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


@traced_as(
    F.gaussian_nll_loss,
    family="missing",
    when=lambda call: isinstance(call.var, Tensor) and call.reduction in _REDUCTIONS,
)
def _gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    var = var.unsqueeze(-1) if var.ndim == input.ndim - 1 else var
    var = torch.ops.faithful_ops.provided(var, ~(var < 0), "gaussian_nll_loss: var must not be negative").clamp(min=eps)
    losses = 0.5 * (var.log() + (input - target) ** 2 / var)
    return _reduced(losses + 0.5 * math.log(math.tau) if full else losses, reduction)


def _lengths(lengths: Tensor | Sequence[int], like: Tensor) -> Tensor:
    if isinstance(lengths, Tensor):
        return lengths.to(like.device, torch.int64).flatten()
    return torch.stack([like.new_full((), length, dtype=torch.int64) for length in lengths])


@traced_as(F.ctc_loss, torch.ctc_loss, family="missing", when=lambda call: call.reduction in (*_REDUCTIONS, 0, 1, 2))
def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str | int = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    reduction = _REDUCTIONS[reduction] if isinstance(reduction, int) else reduction
    is_batched = log_probs.ndim == 3
    frames, labels = _lengths(input_lengths, log_probs), _lengths(target_lengths, log_probs)
    batch = log_probs if is_batched else log_probs.unsqueeze(1)
    losses = torch.ops.faithful_ops.ctc_losses(batch, targets.to(labels), frames, labels, blank)
    if zero_infinity:
        losses = torch.where(losses == torch.inf, 0.0, losses)
    if reduction == "mean":
        losses = losses / labels.clamp(min=1)
    return _reduced(losses if is_batched else losses[0], reduction)


# It is new in torch 2.13.
@traced_as(
    *([F.linear_cross_entropy] if hasattr(F, "linear_cross_entropy") else []),
    family="missing",
    when=lambda call: call.options is not None,
)
def _linear_cross_entropy(*args: Any, options: Any = None, **kwargs: Any) -> Tensor:
    """`options` selects an op that works in chunks to save memory in training, and that has no translation."""
    return F.linear_cross_entropy(*args, **kwargs)
