"""Formulas that look like a layer norm, and that ONNX Runtime would fuse wrongly.

It finds `d / sqrt(mean(d ** 2) + eps) * w`, with `d` either x or `x - mean(x)`, by the types of its nodes. It
may not look at the exponent, the axes, `keepdims`, the epsilon, the order of the operands or the weight.
"""

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.editing import at_each, constant_of
from faithful_ops.onnx.patterns import made_by, readers_of, sources, uncast
from faithful_ops.onnx.reductions import reduced_axes
from faithful_ops.targets.workaround import Step, reproducer, workaround


def _readers(value: ir.Value, op_type: str) -> list[ir.Node]:
    return [node for node in readers_of(value) if node.op_type == op_type]


def _trailing_axes(mean: ir.Node) -> int | None:
    """How many last axes a ReduceMean takes, if it takes no others and keeps them."""
    shape = None if mean.inputs[0] is None else mean.inputs[0].shape
    axes = reduced_axes(mean)
    if not shape or not axes or not mean.attributes.get_int("keepdims", 1):
        return None
    trailing = list(range(len(shape) - len(axes), len(shape)))
    return len(axes) if [axis % len(shape) for axis in axes] == trailing else None


def _is_plain_epsilon(value: ir.Value | None) -> bool:
    """The fused op holds it as a float32 attribute."""
    epsilon = constant_of(value, most=1)
    return epsilon is not None and not epsilon.ndim and float(np.float32(epsilon)) == float(epsilon)


def _is_true_norm(power: ir.Node, mean: ir.Node, shifted: ir.Node, division: ir.Node) -> bool:
    centred, count = uncast(power.inputs[0]), _trailing_axes(mean)
    exponent = constant_of(power.inputs[1], most=1)
    is_square = power.inputs[0] is power.inputs[1] if power.op_type == "Mul" else exponent is not None and exponent == 2
    if not (is_square and count and _is_plain_epsilon(shifted.inputs[1])) or uncast(division.inputs[0]) is not centred:
        return False
    difference = made_by(centred, "Sub")
    if difference and any(made_by(x, "ReduceMean") for x in difference.inputs):
        centre, x = made_by(difference.inputs[1], "ReduceMean"), difference.inputs[0]
        if not centre or _trailing_axes(centre) != count or uncast(centre.inputs[0]) is not uncast(x):
            return False
        return _has_fit_weights(division.outputs[0], x, of_one_type=True)
    return _has_fit_weights(division.outputs[0], power.inputs[0], of_one_type=False)


def _has_fit_weights(normed: ir.Value, x: ir.Value | None, of_one_type: bool) -> bool:
    """Whether the fused op could take x, with the weight and the bias that follow."""
    # A vector is taken for its own weight.
    if normed.shape is None or len(normed.shape) < 2:
        return False
    scaled = _readers(normed, "Mul")
    ends = [*scaled, *(node for product in scaled for node in _readers(product.outputs[0], "Add"))]
    operands = [operand for node in ends for operand in node.inputs if operand is not None]
    # A weight must neither give the normalised axes their length, nor be spread along them.
    if any(node.outputs[0].shape != normed.shape for node in ends):
        return False
    if not all(operand.shape and operand.shape[-1] == normed.shape[-1] for operand in operands):
        return False
    # The fused op swallows a Cast before it, and one before the weight.
    types = {source.dtype for source in sources(x)[1:] or sources(x)}
    if of_one_type:
        return all(types == {node.outputs[0].dtype} for node in scaled)
    return all(dtype is not None and dtype.is_floating_point() for dtype in types)


@workaround(">=1.23", Step.FUSIONS)
@reproducer("""(float[4, 4] x, float[4] w) => (y) <float two = {2}, int64[1] axes = {-1}, float eps = {1e-5}>
    {p = Pow(x, two) m = ReduceMean<keepdims = 0>(p, axes) a = Add(m, eps) r = Sqrt(a) d = Div(x, r) y = Mul(d, w)}""")
@at_each("Add")
def unfuse_false_norms(node: ir.Node) -> None:
    """Write the `+ eps` of such a formula as a Sum, which no fusion looks for. A true norm is left to be fused."""
    mean = next(filter(None, (made_by(x, "ReduceMean") for x in node.inputs)), None)
    power = mean and (made_by(mean.inputs[0], "Pow") or made_by(mean.inputs[0], "Mul"))
    if mean is None or power is None:
        return
    divisions = (
        division for root in _readers(node.outputs[0], "Sqrt") for division in _readers(root.outputs[0], "Div")
    )
    if not all(_is_true_norm(power, mean, node, division) for division in divisions):
        node.op_type = "Sum"
