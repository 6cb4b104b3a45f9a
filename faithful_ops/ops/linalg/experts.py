"""The mixture-of-experts product of transformers, which stands between DeepSeek-V2 and an export."""

import onnx_ir as ir

from faithful_ops.onnx.context import RefusedError
from faithful_ops.onnx.graph import INT64, cast, const, op, shape_of
from faithful_ops.onnx.sizes import Size, cut, pad_end
from faithful_ops.registry import kernel


@kernel(
    "transformers::grouped_mm_fallback",
    family="complex",
    fixes="a model with experts does not export",
    bound="that of the matrix product",
)
def transformers_grouped_mm_fallback(input: ir.Value, weight: ir.Value, offs: ir.Value) -> ir.Value:
    """grouped_mm_fallback(Tensor input, Tensor weight, Tensor offs) -> Tensor"""
    if not isinstance(experts := shape_of(weight)[0], int):
        raise RefusedError("weight has a dynamic number of experts", "give its first axis a fixed size")
    ends: list[Size] = [0, *(cut(cast(offs, INT64), 0, i, i + 1) for i in range(experts))]
    products = [op.MatMul(cut(input, 0, ends[i], ends[i + 1]), op.Gather(weight, const(i))) for i in range(experts)]
    # Rows after the last group belong to no expert, and are zero.
    return pad_end(op.Concat(*products, axis=0), 0, op.Sub(op.Shape(input, end=1), ends[-1]))
