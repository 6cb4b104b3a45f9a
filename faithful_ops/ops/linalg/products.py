"""Matrix products with a bias, an `alpha` or a `beta`, and the product of a mixture of experts."""

import onnx_ir as ir
from torch import Tensor

from faithful_ops.onnx.context import RefusedError, target_has
from faithful_ops.onnx.graph import DOUBLE, HALF_TYPES, INT64, cast, const, dtype_of, fits_type, op, rank_of, shape_of
from faithful_ops.onnx.sizes import Size, cut, pad_end, reshape, size
from faithful_ops.ops.elementwise.promotion import Arithmetic, Operand, is_number, product_is_exact
from faithful_ops.ops.entries import arguments_decomposition, arguments_kernel, is_float64, shorthand
from faithful_ops.registry import Call, kernel


def _adds_bias_after_rounding(call: Call) -> bool:
    """The stock translation takes a Gemm only for a 2-D input. For the others it is a MatMul and an Add."""
    has_half_gemm = call.input.dtype in HALF_TYPES and target_has("Gemm", call.input.dtype)
    if not has_half_gemm or call.bias is None or rank_of(call.input) == 2:
        return False
    return rank_of(call.bias) <= 1 and rank_of(call.weight) == 2 and shape_of(call.weight)[1] != 0


@kernel(
    "aten::linear",
    family="rounding",
    fixes="in float16, the product is rounded before the bias is added",
    bound="that of the matrix product, and one rounding",
    when=_adds_bias_after_rounding,
    takes_half=True,
)
def aten_linear(input: ir.Value, weight: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    """linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor"""
    rows = op.Gemm(op.Flatten(input, axis=-1), weight, bias, transB=1)
    return reshape(rows, op.Shape(input, end=-1), size(weight, 0))


def _scaled_product(bias: ir.Value, a: ir.Value, b: ir.Value, beta: Operand, alpha: Operand) -> ir.Value:
    types = Arithmetic(dtype_of(a), False)
    product = op.MatMul(a, b)
    if not is_number(alpha, 1):
        product = op.Mul(product, types.operand(alpha))
    # With beta zero, eager does not read the bias, so a NaN in it is lost.
    if is_number(beta, 0):
        return product
    bias = cast(bias, types.result)
    return op.Add(product, bias if is_number(beta, 1) else op.Mul(bias, types.operand(beta)))


_PRODUCT_FIXES = "alpha and beta pass through float32; NaN in the input survives beta=0"
_with_factors = shorthand(kernel, family="arithmetic", fixes=_PRODUCT_FIXES, bound="that of the matrix product")


def _is_one_gemm(call: Call) -> bool:
    """A single node rounds once, so it can stay in half precision. It rounds `alpha` and `beta` to that type."""
    dtype = dtype_of(call.mat1)
    factors = (not isinstance(x, ir.Value) and fits_type(x, dtype) for x in (call.alpha, call.beta))
    return dtype in HALF_TYPES and target_has("Gemm", dtype) and all(factors)


def _is_one_matmul(call: Call) -> bool:
    return target_has("MatMul", call.batch1.dtype) and is_number(call.alpha, 1) and is_number(call.beta, 0)


@_with_factors("addmm", takes_half=_is_one_gemm)
def aten_addmm(self: ir.Value, mat1: ir.Value, mat2: ir.Value, beta: Operand = 1, alpha: Operand = 1) -> ir.Value:
    """addmm(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1) -> Tensor"""
    inexact = mat1.dtype == DOUBLE and not (product_is_exact(alpha) and product_is_exact(beta))
    if isinstance(alpha, ir.Value) or isinstance(beta, ir.Value) or inexact or dtype_of(mat1).is_integer():
        return _scaled_product(self, mat1, mat2, beta, alpha)
    return op.Gemm(mat1, mat2, self if beta else None, alpha=float(alpha), beta=float(beta))


@_with_factors("baddbmm", takes_half=_is_one_matmul)
def aten_baddbmm(self: ir.Value, batch1: ir.Value, batch2: ir.Value, beta: Operand = 1, alpha: Operand = 1) -> ir.Value:
    """baddbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1) -> Tensor"""
    return _scaled_product(self, batch1, batch2, beta, alpha)


def _scaled_sum(self: ir.Value, product: ir.Value, beta: float, alpha: float) -> ir.Value:
    dtype = dtype_of(self)
    result = op.Mul(product, const(alpha, dtype))
    return result if beta == 0 else op.Add(op.Mul(self, const(beta, dtype)), result)


_BETA = "with `beta=0`, a NaN in `self` gets through; in float64, `alpha` is a float32"
_TWO_ROUNDINGS = "that of the matrix product, and two roundings"


def _mishandles_factors(call: Call) -> bool:
    return call.beta == 0 or is_float64(call)


@arguments_kernel("addmv", fixes=_BETA, bound=_TWO_ROUNDINGS, when=_mishandles_factors)
def aten_addmv(self: ir.Value, mat: ir.Value, vec: ir.Value, beta: float = 1, alpha: float = 1) -> ir.Value:
    """addmv(Tensor self, Tensor mat, Tensor vec, *, Scalar beta=1, Scalar alpha=1) -> Tensor"""
    return _scaled_sum(self, op.MatMul(mat, vec), beta, alpha)


@arguments_kernel("addbmm", fixes=_BETA, bound=_TWO_ROUNDINGS, when=_mishandles_factors)
def aten_addbmm(self: ir.Value, batch1: ir.Value, batch2: ir.Value, beta: float = 1, alpha: float = 1) -> ir.Value:
    """addbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1) -> Tensor"""
    return _scaled_sum(self, op.ReduceSum(op.MatMul(batch1, batch2), [0], keepdims=0), beta, alpha)


@arguments_decomposition(
    "linear",
    fixes="a bias beside a weight with one axis does not export",
    bound="that of the sum",
    when=lambda call: call.weight.ndim == 1 and call.bias is not None,
)
def linear_of_a_vector(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (input * weight).sum(-1, dtype=input.dtype) + bias  # type: ignore[operator]


@kernel(
    "transformers::grouped_mm_fallback",
    family="complex",
    fixes="a model with experts does not export",
    bound="that of the matrix product",
)
def transformers_grouped_mm_fallback(input: ir.Value, weight: ir.Value, offs: ir.Value) -> ir.Value:
    """grouped_mm_fallback(Tensor input, Tensor weight, Tensor offs) -> Tensor, which DeepSeek-V2 calls"""
    if not isinstance(experts := shape_of(weight)[0], int):
        raise RefusedError("weight has a dynamic number of experts", "give its first axis a fixed size")
    ends: list[Size] = [0, *(cut(cast(offs, INT64), 0, i, i + 1) for i in range(experts))]
    products = [op.MatMul(cut(input, 0, ends[i], ends[i + 1]), op.Gather(weight, const(i))) for i in range(experts)]
    # Rows after the last group belong to no expert, and are zero.
    return pad_end(op.Concat(*products, axis=0), 0, op.Sub(op.Shape(input, end=1), ends[-1]))
