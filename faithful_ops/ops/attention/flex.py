"""`flex_attention` in plain ops. As in eager, the two functions see every score, and the lists of blocks go unread."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from faithful_ops.ops.attention.tracing import weights_of_scores, with_heads_of


def _at_every_place(function: Callable[..., Tensor], leading: int, captured: Sequence[Any]) -> Callable[..., Tensor]:
    """`function` takes `leading` scores and then a batch, a head, a query and a key, one of each."""

    def over_all(*args: Tensor) -> Tensor:
        return function(*args, *captured)

    for axis in reversed(range(4)):
        over_all = torch.vmap(over_all, (*[0] * leading, *(0 if other == axis else None for other in range(4))))
    return over_all


def flex_attention(
    score_mod: Callable[..., Tensor],
    mask_mod: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    score_captures: Sequence[Any],
    mask_captures: Sequence[Any],
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and in base 2 each query's log of the sum and its largest score."""
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ with_heads_of(query, key).to(wide).transpose(-1, -2) * scale
    places = [torch.arange(n, device=query.device) for n in scores.shape]
    is_seen = _at_every_place(mask_mod, 0, mask_captures)(*places)
    scores = torch.where(is_seen, _at_every_place(score_mod, 1, score_captures)(scores, *places), -torch.inf).to(wide)
    result = weights_of_scores(scores).to(query.dtype) @ with_heads_of(query, value).to(query.dtype)
    return result, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)
