"""Which half-precision nodes may stay as they are, and how those keep their roundings.

A target with few half kernels wraps each float16 node in casts of its own. It then cancels them against the
casts next to them, so roundings vanish.
"""

from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.passes.editing import HALF_TYPES, Inserter, all_nodes
from faithful_ops.targets import Target

FLOAT, FLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16

# These only move data, so they round nothing.
MOVES = frozenset({
    "Compress", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape",
    "ScatterElements", "ScatterND", "Slice", "Split", "SplitToSequence", "Squeeze", "Transpose", "Unsqueeze",
})  # fmt: skip
# These stay float16, so that a GPU can use its tensor cores. Each rounds once.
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


def _may_follow_a_cast(value: ir.Value | None) -> bool:
    """The runtime may take moves out from between two casts, so they are looked through."""
    while value is not None and (node := value.producer()) is not None:
        if node.op_type not in MOVES or node.op_type == "Concat":
            return node.op_type != "Constant"
        value = node.inputs[0]
    return False


def guard_products(model: ir.Model) -> None:
    """Give each float16 product spare casts, for the runtime to cancel in place of the real ones.

    A one-input Max, which no optimiser removes, keeps the spare cast after it apart from the real one.
    """
    for node in all_nodes(model):
        if node.op_type not in _PRODUCTS or node.domain != "":
            continue
        if not any(x is not None and x.dtype == FLOAT16 for x in (*node.inputs, *node.outputs)):
            continue
        add = Inserter(node)
        inputs = [
            add("Cast", add("Cast", x, to=FLOAT), to=FLOAT16) if _wants_spare_casts(x) else x for x in node.inputs
        ]
        if _is_guarded(node):
            for index, x in enumerate(inputs):
                node.replace_input_with(index, x)
            continue
        product = add(node.op_type, *inputs, **node.attributes)
        product.dtype, product.shape = FLOAT16, node.outputs[0].shape
        add.replace(add("Cast", add("Max", add("Cast", product, to=FLOAT)), to=FLOAT16))


def _wants_spare_casts(x: ir.Value | None) -> bool:
    """If an input of the model is widened for another op anyway, the runtime then widens it once and not twice."""
    if x is not None and x.is_graph_input():
        return any(user.op_type == "Cast" and user.outputs[0].dtype == FLOAT for user in x.consumers())
    return _may_follow_a_cast(x) and not _is_spare(x)


def _is_spare(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    return node is not None and node.op_type == "Cast" and widened_from(node.inputs[0], FLOAT16) is not None


def _is_guarded(product: ir.Node) -> bool:
    """A Relu does as well as a Max, if it is all that reads the result: it may come before the rounding or after."""
    casts = list(product.outputs[0].consumers())
    readers = [last for cast in casts for last in cast.successors()]
    if any(last.op_type == "Max" and len(last.inputs) == 1 for last in readers):
        return True
    chain = [product, *casts, *readers, *(last for reader in readers for last in reader.successors())]
    is_inside = not any(node.outputs[0].is_graph_output() for node in chain[:-1])
    return is_inside and [node.op_type for node in chain[1:]] == ["Cast", "Relu", "Cast"] and _is_rounding(chain[-1])


def _is_rounding(cast: ir.Node) -> bool:
    return cast.attributes.get_int("to") == FLOAT16


def widened_from(value: ir.Value | None, dtype: ir.DataType) -> ir.Value | None:
    node = None if value is None else value.producer()
    source = node.inputs[0] if node is not None and node.op_type == "Cast" else None
    return source if source is not None and source.dtype == dtype else None


def lean_arithmetic(model: ir.Model) -> None:
    """Take the casts off an op on two half tensors, unless the model casts its result.

    A device with half kernels rounds the same either way. One without them would drop that last rounding.
    """
    for last in all_nodes(model):
        if last.op_type != "Cast" or (dtype := last.attributes.get_int("to")) not in HALF_TYPES:
            continue
        wide, result = last.inputs[0], last.outputs[0]
        node = None if wide is None else wide.producer()
        if node is None or node.op_type not in ("Add", "Sub", "Mul", "Div") or not _same_op(node, last):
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
    return node.metadata_props.get("namespace", "").endswith("_to_copy.default")
