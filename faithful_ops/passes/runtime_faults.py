"""Respelling nodes that are right in ONNX, but that ONNX Runtime gets wrong."""

import numpy as np
import onnx_ir as ir

from faithful_ops.passes.editing import Inserter, all_nodes, constant_of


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


def _shield_float64_constant(node: ir.Node) -> None:
    """ONNX Runtime deletes `x + c` and `x * c` if c, as a float32, is 0 or 1."""
    neutral = 0 if node.op_type in ("Add", "Sub") else 1
    for side in (1, 0) if node.op_type in ("Add", "Mul") else (1,):
        value = constant_of(node.inputs[side], most=1)
        if value is None or value.dtype != np.float64 or not value.size:
            continue
        if abs(value.item()) < 2 and value.item() != neutral and value.astype(np.float32).item() == neutral:
            x, add = node.inputs[1 - side], Inserter(node)
            if neutral:
                add.replace(add("Neg", add(node.op_type, x, add.constant(np.asarray(-value)))))
            else:
                add.replace(add("Sum", x, add.constant(value if node.op_type == "Add" else np.asarray(-value))))
            return


def avoid_runtime_faults(model: ir.Model) -> None:
    for node in all_nodes(model):
        if node.domain != "":
            continue
        if node.op_type == "ScatterND" and node.attributes.get_string("reduction", "none") != "none":
            _serial_scatter(node)
        elif node.op_type in ("Add", "Sub", "Mul", "Div"):
            _shield_float64_constant(node)
