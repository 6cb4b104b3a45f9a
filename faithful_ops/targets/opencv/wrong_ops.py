"""Single nodes on which OpenCV gives another result than eager."""

from typing import Any

import onnx_ir as ir

from faithful_ops.onnx.editing import called_op
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term
from faithful_ops.targets import common_rewrites as common
from faithful_ops.targets.replacing import as_it_stands, formula
from faithful_ops.targets.workaround import Step, Workaround, reproducer, workaround

_SHORTER = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.INT32)

RACING_SCATTERS = Workaround(Fault.ALL_SCATTERS_RACE, ">=5.1", None)  # Whether threads meet is up to chance.
IN_COMMON = (
    common.build_empty_results(">=5.1", Step.NODES, reproducer=None),  # No small graph is known to show it.
    common.centre_norms(">=5.1", Step.NODES),
    common.raise_subnormal_floors(">=5.1", Step.FORMULAS, flag=Fault.FLUSHES_SUBNORMALS),
    common.keep_nan_in_clips(">=5.1", Step.FORMULAS),
    common.keep_nan(">=5.1", Step.FORMULAS),
)


def _is_no_silu(node: ir.Node) -> bool:
    """There the product with x brings the NaN back."""
    return not called_op(node).startswith("aten.silu")


@workaround(">=5.1", Step.FORMULAS)
@reproducer("(float[99] x) => (y) {nans = Sqrt(x) y = Sigmoid(nans)}")
@formula("Sigmoid", ir.DataType.FLOAT, when=_is_no_silu)
def keep_nan_in_sigmoids(x: Term) -> Term:
    """Sigmoid gives a number for a NaN."""
    return common.keeping_nan(x)


@workaround(">=5.1", Step.FORMULAS)
@reproducer("(int32[1] x = {300}) => (y) {y = Cast<to = 3>(x)}")
@formula("Cast", ir.DataType.INT32, ir.DataType.INT64)
def wrap_narrowing_casts(x: Term, to: int, **_: Any) -> Term | None:
    """A Cast to a shorter integer stops at the ends of its range, and does not wrap around."""
    return common.wrapped(x, to) if to in _SHORTER and ir.DataType(to).itemsize < x.dtype.itemsize else None


@workaround(">=5.1", Step.FORMULAS)
@reproducer("(float[3] x, int64[1, 1] i = {-1}) => (y) {y = GatherND(x, i)}")
@formula("GatherND", *ir.DataType)
def index_from_the_front(x: Term, indices: Term, batch_dims: int = 0) -> Term:
    """GatherND reads outside the tensor for a negative index. So such an index has its axis's length added."""
    ends = indices.along("Shape", start=-1) + batch_dims
    lengths = x.along("Shape").along("Slice", [batch_dims], ends.value)
    return as_it_stands(x, indices + (indices < 0).to(indices.dtype) * lengths, batch_dims=batch_dims)
