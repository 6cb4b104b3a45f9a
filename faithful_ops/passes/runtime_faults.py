"""Respelling nodes that would give another result than eager in ONNX Runtime, or crash it."""

import numpy as np
import onnx_ir as ir

from faithful_ops.passes.editing import IDENTITIES, Inserter, all_nodes, constant_of, constant_sides, is_exactly


def _serial_scatter(node: ir.Node) -> None:
    """The CPU's reducing ScatterND loses updates to one row when threads race. ScatterElements does not."""
    (data, indices, updates), add = node.inputs, Inserter(node)
    shape, depth = add("Shape", data), add("Shape", indices, start=-1)
    indexed, rest = add("Slice", shape, [0], depth), add("Slice", shape, depth, add("Shape", shape))
    rows, width = (add("ReduceProd", add("Concat", sizes, [1], axis=0)) for sizes in (indexed, rest))
    # GatherND numbers the rows, and wraps and checks the indices as ScatterND would.
    numbers = add("Reshape", add("Range", 0, add("Squeeze", rows), 1), indexed, allowzero=1)
    targets = add("Reshape", add("GatherND", numbers, indices), [-1, 1])
    grid = add("Concat", add("Shape", targets, end=1), width, axis=0)
    flat = add(
        "ScatterElements",
        add("Reshape", data, add("Concat", rows, width, axis=0), allowzero=1),
        add("Expand", targets, grid),
        add("Reshape", updates, grid, allowzero=1),
        reduction=node.attributes.get_string("reduction"),
    )
    add.replace(add("Reshape", flat, shape, allowzero=1))


def _shield_constant(node: ir.Node) -> None:
    """ONNX Runtime deletes `x + c` and `x * c` if c, as a float32, equals 0 or 1. It leaves Sum alone."""
    identity = IDENTITIES[node.op_type]
    for side in constant_sides(node):
        value = constant_of(node.inputs[side], most=1)
        if value is None or value.dtype not in (np.float32, np.float64) or not value.size or abs(value.item()) > 2:
            continue
        if value.astype(np.float32).item() == identity and not is_exactly(value, identity):
            x, add, negated = node.inputs[1 - side], Inserter(node), np.asarray(-value)
            if identity:
                add.replace(add("Neg", add(node.op_type, x, add.constant(negated))))
            else:
                add.replace(add("Sum", x, add.constant(value if node.op_type == "Add" else negated)))
            return


def _source(value: ir.Value | None) -> ir.Node | None:
    node = None if value is None else value.producer()
    return _source(node.inputs[0]) if node is not None and node.op_type == "Identity" else node


def _cast_before_transpose(node: ir.Node) -> None:
    """Loading a Transpose of the batch axis, then a Cast, then a MatMul crashes ONNX Runtime's process."""
    for index, value in enumerate(node.inputs):
        cast = _source(value)
        move = _source(cast.inputs[0]) if cast is not None and cast.op_type == "Cast" else None
        if cast is None or move is None or move.op_type != "Transpose":
            continue
        if len(perm := move.attributes.get_ints("perm", ())) > 2 and perm[0] != 0:
            add = Inserter(node)
            node.replace_input_with(
                index, add("Transpose", add("Cast", move.inputs[0], to=cast.attributes.get_int("to")), perm=perm)
            )


def _infinite_bounds(node: ir.Node) -> None:
    """A Clip's missing bound is the largest finite number, which would clamp an infinity."""
    types = [x.dtype for x in (*node.inputs, *node.outputs) if x is not None and x.dtype is not None]
    if not types or not types[0].is_floating_point():
        return
    node.resize_inputs(3)
    for index, bound in ((1, -np.inf), (2, np.inf)):
        if node.inputs[index] is None:
            node.replace_input_with(index, Inserter(node).constant(np.array(bound, types[0].numpy())))


def avoid_runtime_faults(model: ir.Model) -> None:
    for node in all_nodes(model):
        if node.domain != "":
            continue
        if node.op_type == "ScatterND" and node.attributes.get_string("reduction", "none") != "none":
            _serial_scatter(node)
        elif node.op_type == "Clip":
            _infinite_bounds(node)
        elif node.op_type == "MatMul":
            _cast_before_transpose(node)
        elif node.op_type in IDENTITIES:
            _shield_constant(node)
