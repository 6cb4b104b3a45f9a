"""The matrix product that kernels use for their own ends. It keeps float32's accuracy where a target would not.

Under Fault.PRODUCTS_IN_TF32 a factor is rounded to 11 significant bits. For a target that is sure to do so, each factor
is split into a high part, which has only 11, and the rest. Three products of parts then give the whole, to about 2^-22
of each term. A file that only may meet the fault holds the plain products, and the same in float64 for a probe to
choose, which takes far fewer nodes.
"""

import contextvars
from collections.abc import Callable

import onnx_ir as ir

from faithful_ops.onnx.context import holding, target_may_meet, target_suffers
from faithful_ops.onnx.control_flow import Way, choose_all, replaced_if
from faithful_ops.onnx.graph import DOUBLE, FLOAT, node_of, op
from faithful_ops.onnx.marks import PRODUCT_MARK
from faithful_ops.onnx.patterns import made_by
from faithful_ops.onnx.probes import probe
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import as_term

_TF32 = Fault.PRODUCTS_IN_TF32
_chosen: contextvars.ContextVar[ir.DataType | None] = contextvars.ContextVar("product_type", default=None)
"""The type of the products in the way that is being built, if a probe has chosen that way."""

_LARGEST_TF32 = (2 - 2**-10) * 2.0**127


def _parts(x: ir.Value, mind_infinities: bool) -> tuple[ir.Value, ir.Value]:
    """(high, low). The high part is finite, so an infinity never meets a low part of zero."""
    whole = as_term(x, FLOAT)
    finite = whole.apply("Clip", -_LARGEST_TF32, _LARGEST_TF32)
    if mind_infinities:
        # The largest number times a low part could overflow, with the sign that cancels the true infinity.
        finite = finite.unless(whole.apply("IsInf"), whole.apply("Sign"))
    high = (finite * 2.0**-14).leading(11, may_fuse=False) * 2.0**14  # or the split could overflow
    return high.value, (whole - high).value


def _marked(result: ir.Value) -> ir.Value:
    node_of(result).metadata_props[PRODUCT_MARK] = "1"
    return result


def _widened(x: ir.Value) -> ir.Value:
    if (node := made_by(x, "Transpose", past=())) is None:
        return _marked(op.Cast(x, to=DOUBLE))
    # With the plain product as its only reader, the first Transpose is fused into that. The Sum does nothing, but it
    # keeps this one apart: see Fault.FUSES_FLOAT64_TRANSPOSE.
    return op.Sum(op.Transpose(_marked(op.Cast(node.inputs[0], to=DOUBLE)), perm=node.attributes.get_ints("perm")))


def needs_a_probe(dtype: ir.DataType) -> bool:
    return dtype == FLOAT and target_may_meet(_TF32) and _chosen.get() is None


def with_products_in(dtype: ir.DataType, work: Way) -> Way:
    """`work`, for a branch to which a probe has led."""

    def way() -> list[ir.Value]:
        with holding(_chosen, dtype):
            return list(work())

    return way


def redone_if_rounded(work: Way, dtype: ir.DataType) -> list[ir.Value]:
    """`work()`, with one choice for all its products. It suits small results, since it copies them."""
    if not needs_a_probe(dtype):
        return list(work())
    results = with_products_in(FLOAT, work)()
    return replaced_if("redone", probe(results[0]), results, with_products_in(DOUBLE, work), FLOAT)


def chosen_first(x: ir.Value, work: Way, dtype: ir.DataType, quick: Way | None = None) -> list[ir.Value]:
    """The same for large results of the data x. `quick` is a way for runtimes that do not round."""
    if not needs_a_probe(dtype):
        return list((quick or work)())
    ways = with_products_in(DOUBLE, work), with_products_in(FLOAT, quick or work)
    return choose_all("rounds", probe(x), *ways, FLOAT)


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
    if needs_a_probe(dtype):
        return redone_if_rounded(lambda: [product(a, b, dtype, multiply)], dtype)[0]
    if dtype == FLOAT and _chosen.get() == DOUBLE:
        return op.Cast(_marked(multiply(_widened(a), _widened(b))), to=FLOAT)
    if dtype != FLOAT or _chosen.get() or not target_suffers(_TF32):
        return _marked(multiply(a, b))
    (a_high, a_low), (b_high, b_low) = _parts(a, mind_infinities), _parts(b, mind_infinities)
    pairs = (a_low, b_high), (a_high, b_low), (a_high, b_high)
    first, second, main = (_marked(multiply(*pair)) for pair in pairs)
    return op.Add(op.Add(first, second), main)
