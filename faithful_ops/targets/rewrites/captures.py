"""Values that cross the border of a branch or a Loop, where runtimes and tools lose track of them."""

import functools

import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter, at_each, bodies_of, called_op, is_weight

FLOAT = ir.DataType.FLOAT


def _is_computed_tensor(value: ir.Value) -> bool:
    node = value.producer()
    if node is None or isinstance(value.type, ir.SequenceType | ir.OptionalType):
        return False
    return node.op_type != "Constant" and "Sequence" not in node.op_type


@at_each("Loop")
def pin_inner_captures(loop: ir.Node) -> None:
    """A runtime may reuse the memory of an outer value that only the body's inner branches and Loops read.

    So the body itself reads its shape. Nothing uses that, so this must follow the removal of dead nodes.
    """
    body = loop.attributes["body"].as_graph()
    inside = dict.fromkeys(ir.traversal.RecursiveGraphIterator(body))
    read = dict.fromkeys(x for node in inside for x in node.inputs if x is not None and x.producer() not in inside)
    pinned = {x for node in body for x in node.inputs}
    for value in read:
        if value not in pinned and _is_computed_tensor(value):
            Inserter(body[0])("Shape", value)


@at_each("Loop")
def steady_loop_values(loop: ir.Node) -> None:
    """Give the number of the pass no axes, and copy a carried value that is only handed on to another."""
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


@at_each("Gather")
def read_rows_outside_too(node: ir.Node) -> None:
    """A quantiser widens the rows of a table again only for a reader in the main graph, so they get one."""
    (rows,), graph = node.outputs, node.graph
    readers = list(rows.uses())
    if is_weight(node.inputs[0]) and graph is not None and readers and all(x.graph is not graph for x, _ in readers):
        graph.insert_after(node, copy := ir.node("Identity", [rows], metadata_props=dict(node.metadata_props)))
        copy.outputs[0].type, copy.outputs[0].shape = rows.type, rows.shape
        for reader, index in readers:
            reader.replace_input_with(index, copy.outputs[0])


def cast_what_comes_in(model: ir.Model) -> None:
    """Give each float32 value that a body reads from the main graph a Cast to float32, which runtimes remove.

    A converter to float16 leaves alone a node that it is told to, but narrows the values that its bodies read.
    """
    graph = model.graph
    for node in (node for node in graph if "embedding_bag" not in called_op(node)):
        for body in bodies_of(node):
            casts: dict[ir.Value, ir.Value] = {}
            for inner in [inner for inner in body.all_nodes() if inner.op_type != "Cast"]:
                for index, x in enumerate(inner.inputs):
                    if x is not None and x.dtype == FLOAT and (source := x.producer()) and source.graph is graph:
                        if x not in casts:
                            casts[x] = Inserter(body[0])("Cast", x, to=FLOAT)
                            casts[x].shape = x.shape
                        inner.replace_input_with(index, casts[x])


def show_deep_constants(model: ir.Model) -> None:
    """Tools look one body deep for a constant's readers, and drop it if they see none. So it gets an Identity there."""
    graph = model.graph
    bodies = [body for node in graph for body in bodies_of(node)]
    outermost = {inner: body for body in bodies for inner in body.all_nodes()}
    for value in graph.initializers.values():
        uses = [(node, index) for node, index in value.uses() if node.graph is graph or node in outermost]
        if uses and all(node.graph not in (graph, outermost.get(node)) for node, _ in uses):
            reader, index = uses[0]
            shown = Inserter(outermost[reader][0])("Identity", value)
            shown.type, shown.shape = value.type, value.shape
            reader.replace_input_with(index, shown)


def order_after_captures(model: ir.Model) -> None:
    """Make an If's condition depend on all that its branches read. Tools sort nodes by their own inputs alone."""
    graph = model.graph
    for node in [node for node in graph if node.op_type == "If" and "embedding_bag" not in called_op(node)]:
        inner = (x for body in bodies_of(node) for reader in body.all_nodes() for x in reader.inputs)
        missing = dict.fromkeys(x for x in inner if x is not None and _is_computed_tensor(x) and x.graph is graph)
        todo, seen = [node], set[ir.Node]()
        while todo and missing:
            for source in set(todo.pop().predecessors()) - seen:
                seen.add(source)
                todo.append(source)
                for x in source.outputs:
                    missing.pop(x, None)
        if late := [x for x in missing if x.dtype == FLOAT]:
            add = Inserter(node)
            sizes = functools.reduce(functools.partial(add, "Add"), (add("Size", x) for x in late))
            node.replace_input_with(0, add("And", node.inputs[0], add("GreaterOrEqual", sizes, 0)))
