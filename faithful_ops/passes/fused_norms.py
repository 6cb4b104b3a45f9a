"""Formulas that look like a layer norm and are not one.

A runtime finds `d / sqrt(mean(d ** 2) + eps) * w`, with `d` either x or `x - mean(x)`, by the types of its nodes. It
may not look at the exponent, the axes, `keepdims`, the epsilon, the order of the operands or the weight's shape.
"""

import numpy as np
import onnx_ir as ir

from faithful_ops.passes.editing import at_each, constant_of

_PASSING = ("Cast", "Identity")


def _uncast(value: ir.Value | None) -> ir.Value | None:
    node = None if value is None else value.producer()
    return _uncast(node.inputs[0]) if node is not None and node.op_type in _PASSING else value


def _made_by(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """The node that gives `value`, but for casts, if it is of this type."""
    node = None if (value := _uncast(value)) is None else value.producer()
    return node if node is not None and node.op_type == op_type else None


def readers_of(value: ir.Value) -> list[ir.Node]:
    """The nodes that read a value, or a cast of it. A runtime drops some casts, and its fusions look past others."""
    passing = [node for node in value.consumers() if node.op_type in _PASSING]
    return [*value.consumers(), *(reader for node in passing for reader in readers_of(node.outputs[0]))]


def _readers(value: ir.Value, op_type: str) -> list[ir.Node]:
    return [node for node in readers_of(value) if node.op_type == op_type]


def _trailing_axes(mean: ir.Node) -> int | None:
    """How many last axes a ReduceMean takes, if it takes no others and keeps them."""
    shape = None if mean.inputs[0] is None else mean.inputs[0].shape
    axes = (
        constant_of(mean.inputs[1], most=8) if len(mean.inputs) > 1 else np.array(mean.attributes.get_ints("axes", ()))
    )
    if not shape or axes is None or not axes.size or not mean.attributes.get_int("keepdims", 1):
        return None
    return axes.size if list(axes % len(shape)) == list(range(len(shape) - axes.size, len(shape))) else None


def _is_plain_epsilon(value: ir.Value | None) -> bool:
    """The fused op holds it as a float32 attribute."""
    epsilon = constant_of(value, most=1)
    return epsilon is not None and not epsilon.ndim and float(np.float32(epsilon)) == float(epsilon)


def _is_true_norm(power: ir.Node, mean: ir.Node, shifted: ir.Node, division: ir.Node) -> bool:
    centred, count = _uncast(power.inputs[0]), _trailing_axes(mean)
    exponent = constant_of(power.inputs[1], most=1)
    is_square = power.inputs[0] is power.inputs[1] if power.op_type == "Mul" else exponent is not None and exponent == 2
    if not (is_square and count and _is_plain_epsilon(shifted.inputs[1])) or _uncast(division.inputs[0]) is not centred:
        return False
    if (difference := _made_by(centred, "Sub")) and any(_made_by(x, "ReduceMean") for x in difference.inputs):
        centre = _made_by(difference.inputs[1], "ReduceMean")
        if (
            not centre
            or _trailing_axes(centre) != count
            or _uncast(centre.inputs[0]) is not _uncast(difference.inputs[0])
        ):
            return False
    # A weight or a bias must not be what gives the normalised axes their length.
    scaled = _readers(division.outputs[0], "Mul")
    ends = [*scaled, *(node for product in scaled for node in _readers(product.outputs[0], "Add"))]
    return all(node.outputs[0].shape == division.outputs[0].shape for node in ends)


@at_each("Add")
def shield_false_norms(node: ir.Node) -> None:
    """Write the `+ eps` of such a formula as a Sum, which no fusion looks for. A true norm is left to be fused."""
    mean = next(filter(None, (_made_by(x, "ReduceMean") for x in node.inputs)), None)
    power = mean and (_made_by(mean.inputs[0], "Pow") or _made_by(mean.inputs[0], "Mul"))
    if mean is None or power is None:
        return
    divisions = (
        division for root in _readers(node.outputs[0], "Sqrt") for division in _readers(root.outputs[0], "Div")
    )
    if not all(_is_true_norm(power, mean, node, division) for division in divisions):
        node.op_type = "Sum"
