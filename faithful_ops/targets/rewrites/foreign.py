"""Keeping a file away from the runtimes that would load it and get it wrong."""

import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter

NOTICE = "This file is not made for this runtime. Export it with the target of that name"
"""It names the node, which such a runtime's error may quote."""
_FIRST_OPSET = 18


def refuse_other_runtimes(model: ir.Model) -> None:
    """Make a Loop's start depend on a constant op that they lack. The file's own runtime folds it as it loads."""
    nodes = list(model.graph.all_nodes())
    loops = (node for node in nodes if node.op_type == "Loop" and None not in node.inputs[:2])
    loop = next(loops, None)
    if loop is None or model.opset_imports[""] < _FIRST_OPSET or any(node.name == NOTICE for node in nodes):
        return
    add = Inserter(loop)
    is_true = add("Not", lacked := add("OptionalHasElement"))
    lacked.producer().name = NOTICE  # type: ignore[union-attr]
    loop.replace_input_with(1, add("And", loop.inputs[1], is_true))
