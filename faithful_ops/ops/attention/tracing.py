"""Attention over a length that comes from data. torch asks whether that is 0, which tracing cannot answer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.ops.symbolic import in_example
from faithful_ops.registry import Call, traced_as


def with_heads_of(query: Tensor, x: Tensor) -> Tensor:
    """Each head of the keys or values, once for every head of the queries that shares it."""
    return x.repeat_interleave(query.shape[-3] // x.shape[-3], -3)


def weights_of_scores(scores: Tensor) -> Tensor:
    """A query that may see no key gets zeros."""
    return scores.softmax(-1).masked_fill((scores == -torch.inf).all(-1, keepdim=True), 0)


def _has_a_size_from_data(call: Call) -> bool:
    return any(in_example(n) is None for x in (call.query, call.key, call.value) for n in x.shape)


@traced_as(F.scaled_dot_product_attention, family="missing", when=_has_a_size_from_data)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    device = query.device.type
    is_cast = torch.is_autocast_enabled(device) and query.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if is_cast else query.dtype
    with torch.autocast(device, enabled=False):
        q, k, v = (x.to(dtype).to(torch.promote_types(dtype, torch.float32)) for x in (query, key, value))
        if enable_gqa:
            k, v = with_heads_of(q, k), with_heads_of(q, v)
        scores = q * (q.shape[-1] ** -0.5 if scale is None else scale) @ k.transpose(-1, -2)
        if is_causal:
            rows, columns = (torch.arange(x.shape[-2], device=q.device) for x in (q, k))
            scores = scores.masked_fill(rows.unsqueeze(1) < columns, -torch.inf)
        if attn_mask is not None:
            scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        weights = weights_of_scores(scores)
        return ((F.dropout(weights, dropout_p) if dropout_p else weights) @ v).to(dtype)
