"""Values that a Loop's inner branches and Loops read from outside it.

A runtime may keep alive only those that the body's own nodes read, and reuse the memory of the others after one pass.
"""

import onnx_ir as ir

from faithful_ops.passes.editing import Inserter, at_each


def _is_computed_tensor(value: ir.Value) -> bool:
    node = value.producer()
    if node is None or isinstance(value.type, ir.SequenceType | ir.OptionalType):
        return False
    return node.op_type != "Constant" and "Sequence" not in node.op_type


@at_each("Loop")
def pin_inner_captures(loop: ir.Node) -> None:
    """Read the shape of each in the body itself. Nothing uses it, so this must follow the removal of dead nodes."""
    body = loop.attributes["body"].as_graph()
    inside = dict.fromkeys(ir.traversal.RecursiveGraphIterator(body))
    read = dict.fromkeys(x for node in inside for x in node.inputs if x is not None and x.producer() not in inside)
    pinned = {x for node in body for x in node.inputs}
    for value in read:
        if value not in pinned and _is_computed_tensor(value):
            Inserter(body[0])("Shape", value)
