"""Checks that fail the run when an int64 outgrows OpenVINO, which holds it in 32 bits and adds it up in float32."""

from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.onnx.checks import named
from faithful_ops.onnx.editing import Inserter, called_op, varying_values
from faithful_ops.onnx.graph import FLOAT, INT32, INT64
from faithful_ops.onnx.marks import LARGEST_INT32, LARGEST_WHOLE_FLOAT32, NARROW_INTEGERS_RULE
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term
from faithful_ops.onnx.type_inference import infer_types
from faithful_ops.targets.workaround import Step, reproducer, workaround

_SUMS = ("Einsum", "Gemm", "MatMul", "ReduceL1", "ReduceSum")
_STEPS = ("Add", "Cast", "CumSum", "Mul", "Sub")
_CHECK_THEMSELVES = ("aten.pow", "aten.prod", "aten.cumprod", "faithful_ops.running", "aten.embedding_bag")
"""Their steps may overflow with no harm to the result."""
_IS_CHECKED = "faithful_ops.integers_checked"
"""The passes run again if the user optimises later."""


def _zero_if_fitting(sizes: Term, limit: float) -> ir.Value:
    """A scalar int64. A scatter out of range fails, and unlike a Reshape it leaves every shape fixed."""
    add = sizes.add
    is_beyond = (~(sizes < limit) & sizes.equals(sizes)).to(FLOAT)
    beyond = is_beyond.along("Reshape", [-1]).apply("Concat", sizes.like([0]), axis=0)
    zero = add("ScatterElements", [0], beyond.apply("ReduceMax").to(INT64).value, [0])
    return add("Gather", named(zero, NARROW_INTEGERS_RULE), 0)


def _check_before(
    anchor: ir.Node, value: ir.Value, sizes: Term, limit: float, readers: Sequence[tuple[ir.Node, int]]
) -> None:
    add = Inserter(anchor)
    checked = add("Add", value, add("Cast", _zero_if_fitting(sizes, limit), to=value.dtype))
    checked.type, checked.shape = value.type, value.shape
    for node, index in readers:
        node.replace_input_with(index, checked)


def _check_result(node: ir.Node) -> None:
    """The node is run again in float32, which shows how large its result is. Its first operand carries the check."""
    add, is_sum = Inserter(node), node.op_type in _SUMS
    count = 1 if node.op_type.startswith(("Reduce", "Cum", "Cast")) else len(node.inputs)
    floats = [Term(x, add).to(FLOAT) for x in node.inputs[:count] if x is not None]
    floats = [abs(x) for x in floats] if is_sum else floats
    estimate, others = floats[0], (*(x.value for x in floats[1:]), *node.inputs[count:])
    estimate = estimate if node.op_type == "Cast" else estimate.along(node.op_type, *others, **node.attributes)
    first = node.inputs[0]
    assert first is not None
    limit = LARGEST_WHOLE_FLOAT32 if is_sum else LARGEST_INT32
    _check_before(node, first, abs(estimate), limit, [(node, 0)])


def _can_outgrow(node: ir.Node) -> bool:
    types = {None if x is None else x.dtype for x in node.inputs[:1]}
    if node.domain or None in types or called_op(node).startswith(_CHECK_THEMSELVES):
        return False
    if node.op_type in _SUMS:
        return types <= {INT32, INT64}
    if node.op_type == "Cast":
        # Our kernels make indices from floats, and the model's own cast is the one that can be large.
        is_models = called_op(node).startswith(("aten._to_copy", "prims.convert"))
        return is_models and types == {FLOAT} and node.outputs[0].dtype == INT64
    return node.op_type in _STEPS and types == {INT64}


@workaround(
    ">=2026.5",
    Step.CHECKS,
    upstream="https://github.com/openvinotoolkit/openvino/issues/35823",
    flag=Fault.INT64_HAS_32_BITS,
)
@reproducer("(int64[1] x = {2000000000}) => (y) {y = Add(x, x)}")
def check_narrow_integers(model: ir.Model) -> None:
    """An int64 past 32 bits would be cut without a word. Sizes are left alone: no tensor has so many items."""
    if model.meta.get(_IS_CHECKED):
        return
    graph, model.meta[_IS_CHECKED] = model.graph, True
    infer_types(model)
    data = varying_values(graph, by_size=False)
    for node in [node for node in graph if node.outputs and node.outputs[0] in data and _can_outgrow(node)]:
        _check_result(node)
    for x in (x for x in graph.inputs if x.dtype == INT64 and x.uses() and not x.is_initializer()):
        # A Cast of an input to float32 is the one node that gets to see all its 64 bits.
        readers, first = list(x.uses()), graph[0]
        _check_before(first, x, abs(Term(x, Inserter(first)).to(FLOAT)), LARGEST_INT32, readers)
