"""Values that cross the border of a branch, where ONNX Runtime's float16 converter and quantiser lose track of them."""

import functools

import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter, at_each, bodies_of, called_op, is_weight
from faithful_ops.onnx.graph import FLOAT
from faithful_ops.targets.common_rewrites import is_computed_tensor
from faithful_ops.targets.workaround import Step, reproducer, workaround

_WITHOUT_PROBES = ("webgpu", "openvino", "opencv")


@workaround(">=1.23", Step.TOOLS, on="saved-float16", but=_WITHOUT_PROBES)
@reproducer("""(float[1] x = {3}, bool go = {1}) => (y) {m = Neg(x) n = Neg(m)
    y = If<else_branch = e () => (a) {a = Neg(n)}, then_branch = t () => (b) {b = Abs(n)}>(go)}""")
def order_after_captures(model: ir.Model) -> None:
    """Tools sort nodes by their own inputs alone, so make an If's condition depend on all that its branches read."""
    graph = model.graph
    for node in [node for node in graph if node.op_type == "If" and "embedding_bag" not in called_op(node)]:
        inner = (x for body in bodies_of(node) for reader in body.all_nodes() for x in reader.inputs)
        missing = dict.fromkeys(x for x in inner if x is not None and is_computed_tensor(x) and x.graph is graph)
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


@workaround(">=1.23", Step.TOOLS, on="float16", but=_WITHOUT_PROBES)
@reproducer("""(float[1] x = {3}, bool go = {1}) => (y) {n = Neg(x)
    [spared] y = If<else_branch = e () => (a) {a = Neg(n)}, then_branch = t () => (b) {b = Abs(n)}>(go)}""")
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


@workaround(">=1.23", Step.TOOLS, on="quantizer")
@reproducer("""(int64[1] i = {1}, bool go = {1}) => (y) <float[2, 1] table = {0, 255}> {r = Gather(table, i)
    y = If<else_branch = e () => (a) {a = Neg(r)}, then_branch = t () => (b) {b = Abs(r)}>(go)}""")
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


@workaround(">=1.23", Step.LAST, on="float16")
@reproducer("""(float x = {3}, bool go = {1}) => (y) <float w = {2}> {y = If<else_branch = e () => (a) {a = Neg(x)},
    then_branch = t () => (b) {b = If<else_branch = e () => (c) {c = Neg(x)},
    then_branch = t () => (d) {d = Mul(x, w)}>(go)}>(go)}""")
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
