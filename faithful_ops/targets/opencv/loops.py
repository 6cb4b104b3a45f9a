"""The Loops that OpenCV loads and gets wrong."""

import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter, at_each
from faithful_ops.onnx.target import Fault
from faithful_ops.targets.common_rewrites import is_computed_tensor
from faithful_ops.targets.workaround import Step, Workaround, reproducer, workaround

NOTICE = "This file is not made for this runtime. Export it with the target of that name"
"""It names the node, which such a runtime's error may quote."""
_FIRST_OPSET = 18

_ROW_BY_ROW = """(float[2, 2] x) => (y) <int64 n = {2}, bool on = {1}>
    {rows = Loop<body = g (int64 i, bool go) => (go, row) {row = Gather(x, i)}>(n, on) y = Neg(rows)}"""

CHANGING_STATES = Workaround(Fault.LOOP_STATES_NEED_ONE_SHAPE, ">=5.1", None)  # No small graph is known to show it.


@workaround(">=5.1", Step.CONTROL_FLOW, also="cpu", but=("opencv",))
@reproducer(_ROW_BY_ROW)
def refuse_other_runtimes(model: ir.Model) -> None:
    """OpenCV and OpenVINO would load the default file, and get its Loops wrong.

    So a Loop's start depends on a constant op that they lack. ONNX Runtime folds it as it loads the file.
    """
    nodes = list(model.graph.all_nodes())
    loops = (node for node in nodes if node.op_type == "Loop" and None not in node.inputs[:2])
    loop = next(loops, None)
    if loop is None or model.opset_imports[""] < _FIRST_OPSET or any(node.name == NOTICE for node in nodes):
        return
    add = Inserter(loop)
    is_true = add("Not", lacked := add("OptionalHasElement"))
    lacked.producer().name = NOTICE  # type: ignore[union-attr]
    loop.replace_input_with(1, add("And", loop.inputs[1], is_true))


@workaround(">=5.1", Step.LAST, flag=Fault.MUDDLES_LOOP_VALUES)
@reproducer(_ROW_BY_ROW)
@at_each("Loop")
def steady_loop_values(loop: ir.Node) -> None:
    """The number of a Loop's pass has axes, and a value that is handed on to another shares its memory.

    So a series would gain an axis, and a recurrence would overwrite its last term. Reshape the one, and copy the other.
    """
    body = loop.attributes["body"].as_graph()
    turn = body.inputs[0]
    if (uses := list(turn.uses())) and not all(node.op_type == "Reshape" for node, _ in uses):
        scalar = Inserter(body[0])("Reshape", turn, [])
        for node, index in uses:
            node.replace_input_with(index, scalar)
    for node in body:
        is_handed_on = node.op_type == "Identity" and node.inputs[0] in body.inputs[2:]
        if is_handed_on and node.outputs[0].dtype != ir.DataType.BOOL:
            node.op_type = "Max"
            node.resize_inputs(2)
            node.replace_input_with(1, node.inputs[0])


@workaround(">=5.1", Step.LAST)
@reproducer("""(float[2] x, bool on = {1}) => (y) <int64 n = {3}> {w = Neg(x) z = Loop<body = g
    (int64 i, bool go, float[2] a) => (go, e) {b = If<else_branch = f () => (d) {d = Neg(a)}, then_branch = t () => (c)
    {p = Add(a, w) q = Softmax(p) r = Softmax(q) c = Add(r, p)}>(go) e = Neg(b)}>(n, on, x) y = Neg(z)}""")
@at_each("Loop")
def pin_inner_captures(loop: ir.Node) -> None:
    """After a Loop's first pass, it overwrites an outer value that only the body's inner branches and Loops read.

    So the body itself reads its shape. Nothing uses that, so this must follow the removal of dead nodes.
    """
    body = loop.attributes["body"].as_graph()
    inside = dict.fromkeys(ir.traversal.RecursiveGraphIterator(body))
    read = dict.fromkeys(x for node in inside for x in node.inputs if x is not None and x.producer() not in inside)
    pinned = {x for node in body for x in node.inputs}
    for value in read:
        if value not in pinned and is_computed_tensor(value):
            Inserter(body[0])("Shape", value)
