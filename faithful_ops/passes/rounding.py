"""Which half-precision nodes may stay as they are, and how those keep their roundings.

ONNX Runtime's CPU provider has almost no half kernels. For float16 it wraps a node in casts, and then
cancels them against the casts next to them, so roundings vanish. For bfloat16 it refuses the model.
"""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

FLOAT, FLOAT16, BFLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16

# These only move data, and have a kernel for both half types.
_MOVES = frozenset({
    "Compress", "Concat", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape",
    "ScatterElements", "ScatterND", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze",
})  # fmt: skip
_FLOAT16_MOVES = frozenset({"Expand", "SplitToSequence"})
# These stay float16, so that a GPU can use its tensor cores. Each rounds once.
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})


def needs_no_widening(inputs: Sequence[ir.Value], results: Sequence[ir.Value]) -> bool:
    """Whether the new nodes on one op's half `inputs` only move them, but for a single float16 product."""
    float16 = all(value.dtype == FLOAT16 for value in inputs)
    reached, todo, products = set(inputs), list(inputs), set()
    while todo:
        for node, index in todo.pop().uses():
            # A node that is in a graph already belongs to an earlier op.
            if node.graph is not None or node.op_type in ("Shape", "Size") or (node.op_type, index) == ("CastLike", 1):
                continue
            if node.op_type in _PRODUCTS and float16:
                products.add(node)
            elif not (node.op_type in _MOVES or (float16 and node.op_type in _FLOAT16_MOVES)):
                return False
            elif node.attributes.get_string("reduction", "none") != "none":
                return False
            todo.extend(value for value in node.outputs if value not in reached)
            reached.update(node.outputs)
    return len(products) <= 1 and reached.issuperset(results)


def _all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    for graph in (model.graph, *model.functions.values()):
        yield from list(ir.traversal.RecursiveGraphIterator(graph))


def _cast(x: ir.Value, dtype: ir.DataType) -> ir.Node:
    node = ir.node("Cast", [x], {"to": dtype})
    node.outputs[0].dtype, node.outputs[0].shape = dtype, x.shape
    return node


def guard_products(model: ir.Model) -> None:
    pass


def _widened_from(value: ir.Value | None, dtype: ir.DataType) -> ir.Value | None:
    node = None if value is None else value.producer()
    source = node.inputs[0] if node is not None and node.op_type == "Cast" else None
    return source if source is not None and source.dtype == dtype else None


def lean_arithmetic(model: ir.Model) -> None:
    """Take the casts off an op on two half tensors, unless the model casts its result.

    A device with half kernels rounds the same either way. The CPU provider would drop that last rounding.
    """
    for last in _all_nodes(model):
        if last.op_type != "Cast" or (dtype := last.attributes.get_int("to")) not in (FLOAT16, BFLOAT16):
            continue
        wide, result = last.inputs[0], last.outputs[0]
        node = None if wide is None else wide.producer()
        if node is None or node.op_type not in ("Add", "Sub", "Mul", "Div") or not _same_op(node, last):
            continue
        sources = [_widened_from(x, ir.DataType(dtype)) for x in node.inputs]
        own_casts = all(x is not None and _same_op(x.producer(), node) for x in node.inputs)
        if None in sources or not own_casts or any(_is_models_cast(user) for user in result.consumers()):
            continue
        plain = ir.node(node.op_type, sources, version=node.version, metadata_props=dict(node.metadata_props))
        assert last.graph is not None
        ir.convenience.replace_nodes_and_values(last.graph, last, [last], [plain], [result], plain.outputs)


def _same_op(a: ir.Node | None, b: ir.Node) -> bool:
    """Whether two nodes came from one ATen call."""
    return a is not None and a.metadata_props.get("namespace") == b.metadata_props.get("namespace")


def _is_models_cast(node: ir.Node) -> bool:
    return node.metadata_props.get("namespace", "").endswith("_to_copy.default")
