"""Rewrites for faults that several runtimes have. Each of those has its own record of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.context import target_may_meet
from faithful_ops.onnx.editing import Inserter, called_op, constant_of, static_size
from faithful_ops.onnx.graph import FLOAT, HALF_TYPES, typed
from faithful_ops.onnx.patterns import made_by, rank
from faithful_ops.onnx.probes import PROBE, variances_cancel
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term
from faithful_ops.targets.replacing import as_it_stands, formula, on_device
from faithful_ops.targets.workaround import reproducer

_INTEGERS, _SUMS = (ir.DataType.INT32, ir.DataType.INT64), ("Add", "Sub")
_WIDEST_GROUP = 64


@reproducer("(float x = {0}) => (y) <float floor = {1e-40}> {m = Max(x, floor) y = Div(x, m)}")
@formula("Clip Max", FLOAT)
def raise_subnormal_floors(x: Term, *bounds: Term) -> Term | None:
    """A subnormal floor is there to keep a divisor from zero, and would itself count as zero."""
    floor, tiny = constant_of(bounds[0].value, most=1) if bounds else None, 2.0**-126
    is_subnormal = floor is not None and ((floor > 0) & (floor < tiny)).any()
    return as_it_stands(x, x.like(tiny), *bounds[1:]) if is_subnormal else None


def keeping_nan(*inputs: Term, **attributes: Any) -> Term:
    result = as_it_stands(*inputs, **attributes)
    for x in inputs:
        if (array := constant_of(x.value, most=1)) is None or (array != array).any():
            result = result.unless(~x.equals(x), x)
    return result


def _is_no_activation(node: ir.Node) -> bool:
    """Like Relu, ReLU6 stays one node, which a runtime fuses with the layer before it."""
    return not node.metadata_props.get("namespace", "").endswith(("hardtanh.default", "relu6.default"))


@reproducer("(float[99] x) => (y) <float a = {0}, float b = {1}> {nans = Sqrt(x) y = Clip(nans, a, b)}")
@formula("Clip", FLOAT, when=_is_no_activation)
def keep_nan_in_clips(*inputs: Term) -> Term:
    """Clip gives a bound in place of a NaN."""
    return keeping_nan(*inputs)


_ON_NAN = (
    formula("Exp Max Min", FLOAT)(keeping_nan),
    formula("Greater", FLOAT)(lambda a, b: b < a),
    formula("GreaterOrEqual", FLOAT)(lambda a, b: b.apply("LessOrEqual", a)),
    formula("Cast", FLOAT)(lambda x, to, **_: ~x.equals(0) if to == ir.DataType.BOOL else None),
)


@reproducer("(float x = {nan}, float a) => (u, v, w) {u = Min(x, a) v = Min(a, x) w = Exp(x)}")
def keep_nan(model: ir.Model) -> None:
    """Max, Min, Exp, Greater and a Cast to bool take a NaN for a number."""
    for replace in _ON_NAN:
        replace(model)


def wrapped(x: Term, to: int, **_: Any) -> Term:
    """An integer's low bits, as a shorter integer."""
    short = ir.DataType(to)
    lowest, mask = int(short.min), 2**short.bitwidth - 1
    return ((x.apply("BitwiseAnd", mask) - lowest).apply("BitwiseAnd", mask) + lowest).to(short)


def is_rounded(node: ir.Node) -> bool:
    """Whether a quotient is rounded to a whole number or a half type, where its last bit can decide."""
    users = [last for user in node.successors() for last in (user.successors() if user.op_type in _SUMS else [user])]
    is_cast = any(user.op_type == "Cast" and user.outputs[0].dtype in (*_INTEGERS, *HALF_TYPES) for user in users)
    return is_cast or any(user.op_type in ("Ceil", "Floor", "Round") for user in users)


def is_computed_tensor(value: ir.Value) -> bool:
    node = value.producer()
    if node is None or isinstance(value.type, ir.SequenceType | ir.OptionalType):
        return False
    return node.op_type != "Constant" and "Sequence" not in node.op_type


def _is_not_for_fusing(node: ir.Node) -> bool:
    """A transformer's norm of a residual sum must stay where optimisers find it, unless the fault is sure."""
    total = made_by(node.inputs[0], "Add", past=("Identity",)) if node.op_type == "LayerNormalization" else None
    is_residual = total is not None and all((rank(x) or 0) > 1 for x in total.inputs)
    is_known = rank(node.inputs[0]) is not None and PROBE not in node.metadata_props
    return is_known and not (is_residual and target_may_meet(Fault.VARIANCES_CANCEL))


def _centre_before_grouping(norm: ir.Node) -> bool:
    """Optimisers look for Reshape(InstanceNormalization(Reshape(image))). Tells whether it is that, and now centred.

    A group is centred by the mean of its first channel. Among n channels, that is within sqrt(n) deviations of its own.
    """
    grouping = made_by(norm.inputs[0], "Reshape", past=()) if called_op(norm) == "aten.group_norm.default" else None
    if grouping is None or (image := grouping.inputs[0]) is None or image.shape is None or len(image.shape) != 4:
        return False
    channels, groups = image.shape[1], static_size(norm.inputs[1])
    if not isinstance(channels, int) or not groups or (width := channels // groups) > _WIDEST_GROUP:
        return False
    x = Term(image, Inserter(grouping))
    centre = x.along("ReduceMean", [2, 3]).along("Gather", [k - k % width for k in range(channels)], axis=1)
    # After a sum, the fused op takes in an Add too.
    centred = typed((x + -centre if made_by(image, "Add", past=()) else x - centre).value, FLOAT, image.shape)
    shapes = [made_by(back.inputs[1], "Shape", past=()) for back in norm.successors() if back.op_type == "Reshape"]
    for reader in [grouping, *(x for x in shapes if x and x.inputs[0] is image and len(x.outputs[0].uses()) == 1)]:
        if reader is not grouping:
            norm.prepend(reader)
        reader.replace_input_with(0, centred)
    return True


@reproducer("(float[1, 2] x = {9999, 10001}, float[2] w) => (y) {y = LayerNormalization(x, w)}")
@on_device("InstanceNormalization LayerNormalization", FLOAT, _is_not_for_fusing, variances_cancel)
def centre_norms(node: ir.Node, x: Term) -> Sequence[ir.Value]:
    """A norm takes the variance as a difference, which cancels far from zero. So the mean is subtracted first."""
    if _centre_before_grouping(node):
        return x.add.again(x.value)
    first = 2 if node.op_type == "InstanceNormalization" else node.attributes.get_int("axis", -1)
    mean = x.along("ReduceMean", list(range(first, 0 if first < 0 else rank(x.value) or 0)))
    results = x.add.again((x - mean).value)
    if len(results) > 1 and results[1].name:
        results[1] = x.add("Add", results[1], mean.value)
    return results


@reproducer("(float x) => (y) {y = Constant<value = float[0, 2] {}>()}")
def build_empty_results(model: ir.Model) -> None:
    """An empty result can come back in another shape, or as one number. If its shape is fixed, it is made from that."""
    graph = model.graph
    for index, result in enumerate(graph.outputs):
        is_made = made_by(result, "ConstantOfShape", past=()) is not None
        if static_size(result) == 0 and result.shape is not None and result.dtype is not None and not is_made:
            zero = ir.tensor(np.zeros(1, result.dtype.numpy()))
            graph.append(shape := ir.node("Constant", [], {"value_ints": list(result.shape.numpy())}))
            graph.append(made := ir.node("ConstantOfShape", shape.outputs, {"value": zero}))
            graph.outputs[index], name, result.name = made.outputs[0], result.name, f"{result.name}_constant"
            made.outputs[0].name, made.outputs[0].type, made.outputs[0].shape = name, result.type, result.shape
