"""Single nodes on which the CUDA provider gives another result than eager."""

from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter, at_each, is_template
from faithful_ops.onnx.marks import NEVER_EMPTY
from faithful_ops.onnx.reductions import REDUCTIONS, reduced_axes
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term
from faithful_ops.targets.replacing import on_device
from faithful_ops.targets.workaround import EVERY_TARGET, Step, Workaround, reproducer, workaround

# fmt: off
FOR_KERNELS = (
    Workaround(Fault.GATHER_NEVER_FAILS, ">=1.32", "(float[2] x, int64 i = {5}) => (y) {y = Gather(x, i)}", also="cpu"),
    Workaround(Fault.INT64_EXTREMES_THROUGH_FLOAT64, ">=1.32",
               "(int64[2] x = {1, 9007199254740993}) => (y) {y = ReduceMax(x)}", also="cpu"),
    Workaround(Fault.PRODUCTS_IN_TF32, ">=1.32", "(float[256, 256] x) => (y) {y = MatMul(x, x)}", also="cpu"),
    Workaround(Fault.READING_BACK_WAITS, ">=1.32", None),  # It costs time, and changes no result.
    Workaround(Fault.SCATTER_OF_NAN_HANGS, ">=1.32",
               '(float[1] x = {nan}, int64[1] i = {0}) => (y) {y = ScatterElements<reduction = "mul">(x, i, x)}',
               also="cpu", on="cuda-model"),
    Workaround(Fault.TOP_K_IS_UNSTABLE, ">=1.32",
               "(float[300] x, int64[1] k = {300}) => (y) {s = Sign(x) v, y = TopK(s, k)}", also=EVERY_TARGET),
    Workaround(Fault.TOP_K_NEEDS_FINITE_ITEMS, ">=1.32",
               "(float[3] x = {1, -inf, 2}, int64[1] k = {3}) => (y) {y, i = TopK(x, k)}", also=EVERY_TARGET),
)
# fmt: on


def _has_short_rows(node: ir.Node) -> bool:
    shape = None if node.inputs[0] is None else node.inputs[0].shape
    return not shape or not isinstance(length := shape[node.attributes.get_int("axis", -1)], int) or length <= 1024


@workaround(">=1.32", Step.NODES, also="cpu")
@reproducer("(float[1, 2] x = {1e9, 1e9}) => (y) {y = LogSoftmax(x)}")
@on_device("LogSoftmax", ir.DataType.FLOAT, _has_short_rows)
def subtract_the_peak(node: ir.Node, x: Term) -> Sequence[ir.Value]:
    """LogSoftmax adds the logarithm to the largest item first, which can swallow it."""
    return x.add.again((x - x.along("ReduceMax", [node.attributes.get_int("axis", -1)])).value)


@workaround(">=1.32", Step.NODES, also="cpu")
@reproducer("(double[2, 4] x) => (y) {y = Softmax(x)}")
@on_device("Softmax", ir.DataType.DOUBLE, _has_short_rows)
def expand_softmax(node: ir.Node, x: Term) -> Sequence[ir.Value]:
    """A float64 Softmax takes its exponentials in float32."""
    axes = [node.attributes.get_int("axis", -1)]
    powers = (x - x.along("ReduceMax", axes)).apply("Exp")
    return [(powers / powers.along("ReduceSum", axes)).value]


@workaround(">=1.32", Step.LATE, upstream="https://github.com/microsoft/onnxruntime/issues/26041", also=EVERY_TARGET)
@reproducer("(float[0, 2] x) => (y) <int64[1] axes = {0}> {y = ReduceSum<keepdims = 0>(x, axes)}")
@at_each(*REDUCTIONS)
def keep_reduced_axes(node: ir.Node) -> None:
    """A reduction of an empty axis fails unless it keeps that axis. So one that may be empty is kept, then squeezed."""
    if is_template(node) or NEVER_EMPTY in node.meta or node.attributes.get_int("keepdims") != 0:
        return
    x, axes = node.inputs[0], reduced_axes(node)
    if x is None or axes is None or x.shape == ir.Shape([]):
        return
    lengths = [None] if x.shape is None else [x.shape[axis] for axis in axes or range(len(x.shape))]
    if not all(isinstance(length, int) and length for length in lengths):
        add = Inserter(node)
        kept = add(node.op_type, *node.inputs, **{**node.attributes, "keepdims": 1})
        add.replace(add("Squeeze", kept, *[axes][: bool(axes)]))
