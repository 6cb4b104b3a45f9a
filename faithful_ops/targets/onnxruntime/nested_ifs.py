"""Ifs within Ifs, which ONNX Runtime may inline together as it loads the file.

It does so when it knows both conditions, as it does if they come from constants or from sizes that the user has
fixed. A Loop or an If that is moved up twice in this way keeps pointers to freed memory, and the process crashes.
"""

import onnx_ir as ir

from faithful_ops.onnx.control_flow import repeat
from faithful_ops.onnx.editing import Inserter, bodies_of
from faithful_ops.onnx.graph import BOOL, const, op
from faithful_ops.targets.workaround import Step, reproducer, workaround


def _holds_control_flow(node: ir.Node) -> bool:
    return any(bodies_of(inner) for body in bodies_of(node) for inner in body)


@workaround(">=1.23", Step.CONTROL_FLOW)
@reproducer("""(float[2] x, bool go = {1}) => (y) <bool on = {1}> {y = If<else_branch = e () => (a) {a = Neg(x)},
    then_branch = t () => (b) {b = If<else_branch = e () => (c) {c = Neg(x)}, then_branch = t () => (d) {n = Neg(x)
    d = If<else_branch = e () => (f) {f = Neg(n)}, then_branch = t () => (g) {g = Abs(n)}>(go)}>(on)}>(on)}""")
def keep_inner_branches(model: ir.Model) -> None:
    """With constant indices or offsets, loading a scatter or a bag would crash."""
    hidden: dict[ir.Node, ir.Value] = {}
    unknown: set[ir.Value | None] = set()
    """The values that depend on the inputs' data, or on a Loop."""

    def visit(graph: ir.Graph, may_be_inlined: bool) -> None:
        unknown.update(graph.inputs)
        for node in graph:
            operands = node.inputs[:1] if node.op_type == "If" else node.inputs
            is_known = node.op_type in ("Shape", "Size") or unknown.isdisjoint(operands)
            is_settled = node.op_type == "If" and is_known
            if is_settled and may_be_inlined and _holds_control_flow(node) and (test := node.inputs[0]) is not None:
                hidden[node] = test
                is_known = is_settled = False
            if not is_known or node.op_type in ("Loop", "Scan"):
                unknown.update(node.outputs)
            for inner in bodies_of(node):
                visit(inner, is_settled)

    visit(model.graph, may_be_inlined=False)
    # No runtime computes a Loop while it loads a file, so the condition goes through one pass of one.
    for number, (node, test) in enumerate(hidden.items()):
        with Inserter(node).as_current():
            node.replace_input_with(0, repeat(f"hidden_{number}", const(1), lambda _, x: op.And(x, x), test, BOOL))
