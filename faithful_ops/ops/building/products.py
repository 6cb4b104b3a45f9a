"""The matrix product that kernels use for their own ends. It keeps float32's accuracy where a target would not.

Under Fault.PRODUCTS_IN_TF32 a factor is rounded to 11 significant bits. So each factor is split into a high part,
which has only 11, and the rest. Three products of parts then give the whole, to about 2^-22 of each term.
"""

from collections.abc import Callable

import onnx_ir as ir

from faithful_ops.context import target_suffers
from faithful_ops.ops.building.graph import FLOAT, const, op
from faithful_ops.targets import Fault

PRODUCT_MARK = "faithful_ops.product"
"""The key in a node's metadata that marks a product as ours. Its value is UNSPLIT, or "safe"."""
UNSPLIT = "unsplit"
"""A plain float32 product, which would lose its accuracy to TF32."""

_LARGEST_TF32 = (2 - 2**-10) * 2.0**127


def _parts(x: ir.Value, mind_infinities: bool) -> tuple[ir.Value, ir.Value]:
    """(high, low), by Veltkamp's split. The high part is finite, so an infinity never meets a low part of zero."""
    finite = op.Clip(x, const(-_LARGEST_TF32, FLOAT), const(_LARGEST_TF32, FLOAT))
    if mind_infinities:
        # The largest number times a low part could overflow, with the sign that cancels the true infinity.
        finite = op.Where(op.IsInf(x), op.Sign(x), finite)
    small = op.Mul(finite, const(2.0**-14, FLOAT))  # or the next product could overflow
    spread = op.Mul(small, const(2**13 + 1, FLOAT))
    high = op.Mul(op.Sub(spread, op.Sub(spread, small)), const(2.0**14, FLOAT))
    return high, op.Sub(x, high)


def _marked(result: ir.Value, mark: str) -> ir.Value:
    node = result.producer()
    assert node is not None
    node.metadata_props[PRODUCT_MARK] = mark
    return result


def product(
    a: ir.Value,
    b: ir.Value,
    dtype: ir.DataType,
    multiply: Callable[[ir.Value, ir.Value], ir.Value] | None = None,
    mind_infinities: bool = True,
) -> ir.Value:
    """`multiply(a, b)`, which is one node that is linear in each factor: by default, a MatMul.

    A constant factor is split only once: at export if it is small, and else when the file is loaded, so that it is
    stored once. Without `mind_infinities` there are fewer nodes, and an infinite result may come out as NaN.
    """
    multiply = multiply or op.MatMul
    if dtype != FLOAT or not target_suffers(Fault.PRODUCTS_IN_TF32):
        return _marked(multiply(a, b), UNSPLIT if dtype == FLOAT else "safe")
    (a_high, a_low), (b_high, b_low) = _parts(a, mind_infinities), _parts(b, mind_infinities)
    pairs = (a_low, b_high), (a_high, b_low), (a_high, b_high)
    first, second, main = (_marked(multiply(*pair), "safe") for pair in pairs)
    return op.Add(op.Add(first, second), main)
