"""Single nodes on which ONNX Runtime gives another result than eager."""

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.editing import POINTWISE, Inserter, at_each, called_op, constant_of
from faithful_ops.onnx.patterns import made_by
from faithful_ops.onnx.precision.rounding import MOVES
from faithful_ops.onnx.reductions import REDUCTIONS, integers_at
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term
from faithful_ops.targets.workaround import Step, Workaround, reproducer, workaround

_KEEP_THE_SIGN = MOVES | {"Cast", "Clip", "Div", "Mul", "Neg", "Sqrt", "Where"}
_IS_KEPT = "faithful_ops.keeps_zeros"

# fmt: off
FOR_KERNELS = (
    Workaround(Fault.CEIL_POOL_COUNTS_OVERHANG, ">=1.23,<1.29",
               "(float[1, 1, 3] x = {1, 2, 3}) => (y) <float[1, 1, 2] right = {1.5, 3}>"
               "{y = AveragePool<kernel_shape = [2], strides = [2], ceil_mode = 1, count_include_pad = 1>(x)}",
               upstream="https://github.com/microsoft/onnxruntime/pull/29629"),
    Workaround(Fault.DROPS_DROPOUT, ">=1.23", "(float[99] x) => (y) <float p = {0.5}, bool on = {1}>"
               "{a = Abs(x) d, mask = Dropout(a, p, on) y = ReduceMin(d)}"),
    Workaround(Fault.FLOAT32_DFT_IS_INEXACT, ">=1.23",
               "(float[1, 16000, 1] x) => (y) {y = DFT(x)}", but=("webgpu", "opencv")),
    Workaround(Fault.FUSES_FLOAT64_TRANSPOSE, ">=1.23,<1.26",
               "(double[2, 2] x) => (y) {t = Transpose(x) y = MatMul(t, x)}"),
    # No integer that gets past the checks for OpenVINO is too large for float64.
    Workaround(Fault.INTEGERS_THROUGH_FLOAT64, ">=1.23",
               "(int64 x = {3}, int64 n = {39}) => (y) {y = Pow(x, n)}", but=("openvino",)),
    Workaround(Fault.LONG_NORMS_DRIFT, ">=1.23", None, but=("cuda",)),  # It shows only on large planes.
    Workaround(Fault.REDUCTIONS_SKIP_NAN, ">=1.23", "(float[3] x = {1, nan, 2}) => (y) {y = ReduceMax(x)}",
               upstream="https://github.com/microsoft/onnxruntime/issues/10514"),
    Workaround(Fault.RESIZE_ROUNDS_BYTES, ">=1.23",
               '(uint8[1, 2] x = {0, 3}, float[2] by = {1, 2}) => (y) {y = Resize<mode = "linear">(x, "", by)}'),
    Workaround(Fault.SCATTER_ND_RACES, ">=1.23", None),  # Whether threads meet is up to chance.
    Workaround(Fault.UNIQUE_MISREADS_NAN, ">=1.23", "(float[3] x = {1, nan, 2}) => (y) {y = Unique(x)}"),
)
# fmt: on


@workaround(">=1.23", Step.TRANSLATED)
@reproducer("(float[1] x = {inf}) => (y) <float low = {0}> {y = Clip(x, low)}")
@at_each("Clip")
def infinite_clip_bounds(node: ir.Node) -> None:
    """A Clip's missing bound is the largest finite number, which clamps an infinity. So give it an infinite one."""
    types = [x.dtype for x in (*node.inputs, *node.outputs) if x is not None and x.dtype is not None]
    if not types or not types[0].is_floating_point():
        return
    node.resize_inputs(3)
    for index, bound in ((1, -np.inf), (2, np.inf)):
        if node.inputs[index] is None:
            node.replace_input_with(index, Inserter(node).constant(np.array(bound, types[0].numpy())))


@workaround(">=1.32", Step.FUSIONS, on="arm64", but=("cuda",))
@reproducer("(float[4] x = {1e-39, -1e-39, 1e-44, 2}) => (y) {y = Reciprocal(x)}")
@at_each("Reciprocal")
def divide_for_reciprocals(node: ir.Node) -> None:
    """Reciprocal refines an estimate, which for a subnormal gives the wrong infinity.

    A square root is never subnormal, and the fusions of a norm look for its Reciprocal.
    """
    (x,), add = node.inputs, Inserter(node)
    if x is not None and made_by(x, "Sqrt", past=("Identity",)) is None and x.dtype not in (ir.DataType.DOUBLE, None):
        one = add.constant(np.array(1, x.dtype.numpy()))
        one.dtype = x.dtype
        add.replace(add("Div", one, x))


def _is_only_spread_over(value: ir.Value, x: ir.Value) -> bool:
    """Whether all that is computed from it meets a tensor of x's shape, item by item."""

    def meets(reader: ir.Node) -> bool:
        return any(y is not None and (y is x or y.shape == x.shape) for y in reader.inputs if y is not value)

    return not value.is_graph_output() and all(
        reader.op_type in POINTWISE and (meets(reader) or _is_only_spread_over(reader.outputs[0], x))
        for reader in value.consumers()
    )


@workaround(">=1.23,<1.32", Step.LATE)
@reproducer("(float[2, 0] x) => (y) <int64[1] axes = {-1}> {y = ReduceSum<keepdims = 0>(x, axes)}")
@at_each(*REDUCTIONS)
def count_axes_from_the_front(node: ir.Node) -> None:
    """A reduction of an empty tensor leaves a negative axis as it is. So if its input may be empty, give it none.

    A norm's mean is spread over that axis again anyway, and its fusion looks for the -1.
    """
    x, axes = node.inputs[0], integers_at(node, 1)
    if x is None or not x.shape or not axes or min(axes) >= 0 or (x.shape.is_static() and all(x.shape)):
        return
    if not (node.attributes.get_int("keepdims", 1) and _is_only_spread_over(node.outputs[0], x)):
        node.replace_input_with(1, Inserter(node).constant(np.array(axes, np.int64) % len(x.shape)))


def _reaches_a_divisor(value: ir.Value) -> bool:
    """Our `atan2`, `copysign` and `signbit` read the sign by a division too."""
    todo, seen = [value], set()
    while todo:
        for node, index in todo.pop().uses():
            if node.op_type == "Reciprocal" or (node.op_type, index) == ("Div", 1):
                return True
            if node.op_type in _KEEP_THE_SIGN and node not in seen:
                seen.add(node)
                todo += node.outputs
    return False


def _may_be_negative_zero(value: ir.Value) -> bool:
    items = constant_of(value, most=1024)
    return items is None or bool(((items == 0) & (items.astype(float).view("i8") < 0)).any())


@workaround(
    ">=1.23",
    Step.KERNEL_TYPES,
    upstream="https://github.com/microsoft/onnxruntime/issues/32191",
    flag=Fault.WHERE_DROPS_ZERO_SIGN,
)
@reproducer('(bool c = {1}, float a = {-0.0}, float b) => (y) {["aten.where"] w = Where(c, a, b) y = Div(b, w)}')
@at_each("Where")
def keep_negative_zeros(node: ir.Node) -> None:
    """Dividing by what the model's `where` chose could give the wrong infinity.

    Only a Where's second choice keeps a -0, so the choices are swapped. The runtime would undo a Not.
    """
    (test, first, second), result = node.inputs, node.outputs[0]
    if not called_op(node).startswith(("aten.where", "aten.masked_fill")) or _IS_KEPT in node.meta:
        return
    if test is None or first is None or second is None or result.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return
    if not _reaches_a_divisor(result) or not any(map(_may_be_negative_zero, (first, second))):
        return
    add = Inserter(node, {_IS_KEPT: True})
    numbers = Term(add("Cast", test, to=ir.DataType.FLOAT), add)
    kept = [add("Where", (numbers > 0).value, first, second), add("Where", (numbers < 1).value, second, first)]
    if not _may_be_negative_zero(first) or not _may_be_negative_zero(second):
        return add.replace(kept[_may_be_negative_zero(first)])
    # The two are equal, but one may have lost the sign of its zero. This sum is -0 if either is.
    kept[0].dtype = result.dtype
    zero = add("Neg", add("Add", *(add("Neg", x) for x in kept)))
    return add.replace(add("Where", (abs(Term(kept[0], add)) > 0).value, kept[0], zero))
