"""Attention with a mask, a scale, a dropout or a rank that the stock translation gets wrong."""

import math

import onnx_ir as ir

from faithful_ops.onnx.context import context
from faithful_ops.onnx.graph import BOOL, FLOAT, cast, dtype_of, op, opmath, rank_of, shape_of, transposed, typed
from faithful_ops.onnx.sizes import arange, scalar, size
from faithful_ops.onnx.terms import Term, as_term
from faithful_ops.ops.entries import arguments_kernel
from faithful_ops.ops.random.kernels import after_dropout
from faithful_ops.registry import Call


def _zero_if_all_masked(result: Term, mask: ir.Value) -> Term:
    """Reads the mask and not the weights, so that a runtime can still fuse the attention itself."""
    seen = Term(mask) if mask.dtype == BOOL else ~Term.of(mask, opmath(result.dtype)).equals(-math.inf)
    return result.unless(seen.to(FLOAT).along("ReduceMax", [-1] if rank_of(mask) else None) < 1, 0)


def _with_heads_of(query: ir.Value, x: ir.Value) -> ir.Value:
    heads, own = (scalar(size(y, rank_of(y) - 3)) for y in (query, x))
    return typed(op.Gather(x, op.Div(arange(heads), op.Div(heads, own)), axis=-3), dtype_of(x), [None] * rank_of(x))


def _attention_weights(
    query: ir.Value, key: ir.Value, mask: ir.Value | None, is_causal: bool, scale: float | None
) -> Term:
    dtype = dtype_of(query)
    factor = 1 / Term.of(op.Shape(query, start=-1), dtype).apply("Sqrt") if scale is None else scale
    scores = (Term(query) * factor).along("MatMul", transposed(key))
    if is_causal:
        queries, keys = (arange(op.Shape(x, start=-2, end=-1)) for x in (query, key))
        scores = scores.unless(op.Less(op.Unsqueeze(queries, [1]), keys), -math.inf)
    if mask is not None:
        scores += Term.of(-math.inf, dtype).unless(mask, 0) if mask.dtype == BOOL else Term.of(mask, dtype)
    return scores.apply("Softmax", axis=-1)


def _is_ordinary(query: ir.Value, key: ir.Value, value: ir.Value, dropout_p: float, scale: float | None) -> bool:
    """Whether the stock translation is right but for queries whose keys are all masked."""
    plain = {rank_of(x) for x in (query, key, value)} == {4} and not dropout_p and (scale is None or scale > 0)
    return plain and context().stock is not None and 0 not in (*shape_of(query), *shape_of(key))


def _stock_falls_short(call: Call) -> bool:
    if not _is_ordinary(call.query, call.key, call.value, call.dropout_p, call.scale):
        return True
    # Below opset 23 attention is made of plain ops, and masks.py corrects a boolean mask with no new node.
    return call.attn_mask is not None and (call.attn_mask.dtype != BOOL or context().opset >= 23)


@arguments_kernel(
    "scaled_dot_product_attention",
    fixes="a float mask that hides every key, or a negative `scale`, gives NaN; `dropout_p` is dropped; it needs 4-D",
    bound="that of the two matrix products and the softmax",
    when=_stock_falls_short,
    takes_half=lambda call: bool(context().target.half_ops),
)
def aten_scaled_dot_product_attention(
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    attn_mask: ir.Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> ir.Value:
    """scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, ...) -> Tensor"""
    result_type, stock = dtype_of(query), context().stock
    if stock is not None and attn_mask is not None and _is_ordinary(query, key, value, dropout_p, scale):
        result = stock(query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)
        return _zero_if_all_masked(as_term(result, result_type), attn_mask).value
    q, k, v = (cast(x, opmath(result_type)) for x in (query, key, value))
    if enable_gqa:
        k, v = _with_heads_of(q, k), _with_heads_of(q, v)
    weights = _attention_weights(q, k, attn_mask, is_causal, scale)
    if dropout_p:
        weights, _ = after_dropout(weights, dropout_p)
    mixed = weights.along("MatMul", v)
    return (mixed if attn_mask is None else _zero_if_all_masked(mixed, attn_mask)).to(result_type).value
