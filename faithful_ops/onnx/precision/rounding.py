"""Which half-precision nodes may stay as they are, without casts around them."""

from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter, all_nodes, called_op
from faithful_ops.onnx.graph import HALF_TYPES
from faithful_ops.onnx.patterns import made_by, operand_of
from faithful_ops.onnx.target import Target

# These only move data, so they round nothing.
MOVES = frozenset({
    "Compress", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape",
    "ScatterElements", "ScatterND", "Slice", "Split", "SplitToSequence", "Squeeze", "Transpose", "Unsqueeze",
})  # fmt: skip
# On a target that adds them up in float32, these stay in their half type, and round once.
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})


def needs_no_widening(inputs: Sequence[ir.Value], results: Sequence[ir.Value], target: Target) -> bool:
    """Whether the target has each new node on an op's half `inputs`, and all but one product only move data."""
    types = {value.dtype for value in inputs}
    reached, todo, products = set(inputs), list(inputs), set()
    while todo:
        for node, index in todo.pop().uses():
            # A node that is in a graph already belongs to an earlier op.
            if node.graph is not None or node.op_type in ("Shape", "Size") or (node.op_type, index) == ("CastLike", 1):
                continue
            if not all(target.has(node.op_type, dtype) for dtype in types):
                return False
            if node.op_type in _PRODUCTS:
                products.add(node)
            elif node.op_type not in MOVES or node.attributes.get_string("reduction", "none") != "none":
                return False
            todo.extend(value for value in node.outputs if value not in reached)
            reached.update(node.outputs)
    return len(products) <= 1 and reached.issuperset(results)


def widened_from(value: ir.Value | None, dtype: ir.DataType) -> ir.Value | None:
    source = operand_of(value, "Cast")
    return source if source is not None and source.dtype == dtype else None


def lean_arithmetic(model: ir.Model) -> None:
    """Take the casts off an op on two half tensors, unless the model casts its result.

    A device with half kernels rounds the same either way. One without them would drop that last rounding.
    """
    for last in all_nodes(model):
        if last.op_type != "Cast" or (dtype := last.attributes.get_int("to")) not in HALF_TYPES:
            continue
        node, result = made_by(last.inputs[0], "Add", "Sub", "Mul", "Div", past=()), last.outputs[0]
        if node is None or not _same_op(node, last):
            continue
        sources = [widened_from(x, ir.DataType(dtype)) for x in node.inputs]
        own_casts = all(x is not None and _same_op(x.producer(), node) for x in node.inputs)
        if None in sources or not own_casts or any(is_models_cast(user) for user in result.consumers()):
            continue
        add = Inserter(last)
        add.replace(add(node.op_type, *sources))


def _same_op(a: ir.Node | None, b: ir.Node) -> bool:
    """Whether two nodes came from one ATen call."""
    return a is not None and a.metadata_props.get("namespace") == b.metadata_props.get("namespace")


def is_models_cast(node: ir.Node) -> bool:
    return called_op(node).endswith("_to_copy.default")
