"""Respelling patterns that the target's own optimiser would rewrite wrongly."""

import numpy as np
import onnx_ir as ir

from faithful_ops.passes.editing import IDENTITIES, Inserter, at_each, constant_of, constant_sides, is_exactly


@at_each(*IDENTITIES)
def shield_constants(node: ir.Node) -> None:
    """If c rounds to 0 or 1 in float32, write `x + c` as Sum(x, c) and `x * c` as `-(x * -c)`, which are kept."""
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


@at_each("MatMul")
def cast_before_transpose(node: ir.Node) -> None:
    """Turn MatMul(Cast(Transpose(x))) into MatMul(Transpose(Cast(x))), if the Transpose moves the batch axis."""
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
