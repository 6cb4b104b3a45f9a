"""The WebGPU provider's own If."""

import onnx_ir as ir

from faithful_ops.onnx.control_flow import with_results
from faithful_ops.onnx.editing import Inserter, at_each, bodies_of
from faithful_ops.onnx.graph import FLOAT, INT64, node_of
from faithful_ops.targets.workaround import Step, reproducer, workaround

ON_DEVICE = frozenset({
    "Abs", "Add", "Cast", "Clip", "Cos", "Div", "Exp", "Gemm", "Identity", "LayerNormalization", "MatMul", "Max", "Min",
    "Mul", "Neg", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "ReduceSumSquare", "Relu", "Sigmoid", "Sin",
    "Softmax", "Sqrt", "Sub", "Tanh", "Where",
})  # fmt: skip
"""Ops that never leave the device if they compute floats from floats."""
_FLOATS = (FLOAT, ir.DataType.FLOAT16)
_SEQUENCE = ir.SequenceType(ir.TensorType(INT64))  # A converter to float16 would cast one of floats.


def _made_by(value: ir.Value | None, side: ir.Graph) -> str:
    """The op that gives the value in this branch, or "" if it comes from outside."""
    node = None if value is None else value.producer()
    return node.op_type if node is not None and node.graph is side else ""


def _has_borders_on_device(side: ir.Graph) -> bool:
    """Whether no node on the host reads a value from outside or gives a result."""

    def is_fine(node: ir.Node) -> bool:
        if node.op_type == "IsNaN":  # The runtime may remove a Cast or an Identity in front of it.
            return _made_by(node.inputs[0], side) not in ("", "Cast", "Identity")
        computed = (x for x in node.inputs if x is not None and ir.convenience.get_const_tensor(x) is None)
        floats = [*node.outputs, *(x for x in computed if _made_by(x, side) != "IsNaN" or node.op_type != "Where")]
        return node.op_type == "Constant" or (node.op_type in ON_DEVICE and all(x.dtype in _FLOATS for x in floats))

    return all(map(is_fine, side)) and all(_made_by(x, side) in ON_DEVICE for x in side.outputs)


@workaround(">=0.5", Step.LAST, also="cpu")
@reproducer("""(float[4] x, bool c = {1}) => (y) {d = Add(x, x) y = If(c) <
    then_branch = a() => (float[4] p) {p = Sign(d)}, else_branch = b() => (float[4] q) {q = Neg(d)}>}""")
@at_each("If")
def branch_on_host(node: ir.Node) -> None:
    """A value that changes devices as it enters or leaves a branch is copied out of turn, and arrives as zeros.

    The CPU provider's If copies in turn, and gets any If whose first result is a sequence. So we add an empty one. The
    branches' nodes stay on the device, and CUDA keeps the If. Some runtimes have no sequences, so plain Ifs get none.
    """
    if node.outputs[0].type == _SEQUENCE or all(map(_has_borders_on_device, bodies_of(node))):
        return
    add, sides = Inserter(node), {name: side.as_graph() for name, side in node.attributes.items()}
    for side in sides.values():
        side.append(empty := ir.node("SequenceEmpty", [], {"dtype": INT64}, version=add.version))
        empty.outputs[0].type = _SEQUENCE
        side.outputs.insert(0, empty.outputs[0])
    node.attributes.clear()
    sequence, *results = with_results(add("If", node.inputs[0], **sides), len(node.outputs) + 1)
    sequence.type = _SEQUENCE
    add.replace(*results)
    node_of(sequence).name = node.name
