"""Single nodes that a GPU gets wrong, with the few more that put them right.

These get no probe. A branch around them would cost as much, and would hide them from fusions and quantisers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from faithful_ops.onnx.context import target_may_meet, target_suffers
from faithful_ops.onnx.editing import Inserter, called_op, constant_of, is_template, static_size, varying_values
from faithful_ops.onnx.patterns import made_by, rank
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term, infer_types

FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
_NORMS = ("InstanceNormalization", "LayerNormalization")
_DONE = "faithful_ops.detour"
"""Marks the new nodes in their `meta`, since the passes run again if the user optimises later."""


def _again(add: Inserter, node: ir.Node, x: ir.Value | None) -> list[ir.Value]:
    """The node's results for another first input."""
    copy = add(node.op_type, x, *node.inputs[1:], **node.attributes).producer()
    assert copy is not None
    copy.resize_outputs(len(node.outputs))
    for old, new in zip(node.outputs, copy.outputs, strict=True):
        new.name = old.name and f"{old.name}_again"  # An optional output with no name counts as left out.
    return list(copy.outputs)


def _between_bounds(node: ir.Node, x: Term) -> Sequence[ir.Value]:
    """Max and Min keep a NaN."""
    for op_type, bound, none in zip(("Max", "Min"), node.inputs[1:], (-math.inf, math.inf), strict=False):
        if bound is not None and constant_of(bound, most=1) != none:
            x = Term(bound, x.add).apply(op_type, x)
    return [x.apply("Identity").value if x.value is node.inputs[0] else x.value]


def _centred_norm(node: ir.Node, x: Term) -> Sequence[ir.Value]:
    first = 2 if node.op_type == "InstanceNormalization" else node.attributes.get_int("axis", -1)
    mean = x.along("ReduceMean", list(range(first, 0 if first < 0 else rank(x.value) or 0)))
    results = _again(x.add, node, (x - mean).value)
    if len(results) > 1 and results[1].name:
        results[1] = x.add("Add", results[1], mean.value)
    return results


def _from_the_peak(node: ir.Node, x: Term) -> Sequence[ir.Value]:
    return _again(x.add, node, (x - x.along("ReduceMax", [node.attributes.get_int("axis", -1)])).value)


def _softmax(node: ir.Node, x: Term) -> Sequence[ir.Value]:
    axes = [node.attributes.get_int("axis", -1)]
    powers = (x - x.along("ReduceMax", axes)).apply("Exp")
    return [(powers / powers.along("ReduceSum", axes)).value]


def _log_sum(node: ir.Node, x: Term) -> Sequence[ir.Value]:
    """Of the items less their largest, whose exponentials stay in range."""
    axes, attributes = node.inputs[1:], {name: attribute.value for name, attribute in node.attributes.items()}
    peak = x.along("ReduceMax", *axes, **attributes | {"keepdims": 1})
    peak = x.like(0).unless(abs(peak) < math.inf, peak)
    (total,) = _again(x.add, node, (x - peak).value)
    return [x.add("Add", total, peak.along("ReduceMax", *axes, **attributes).value)]


def _is_models_clamp(node: ir.Node) -> bool:
    """Our own formulas see a NaN by other ways. A target that is sure of the fault has a rule for every Clip."""
    return called_op(node).startswith(("aten.clamp", "aten.clip")) and target_may_meet(Fault.BOUNDS_DROP_NAN)


def _is_not_for_fusing(node: ir.Node) -> bool:
    """A transformer's norm of a residual sum must stay where optimisers find it, unless the fault is sure."""
    total = made_by(node.inputs[0], "Add", past=("Identity",)) if node.op_type == "LayerNormalization" else None
    is_residual = total is not None and all((rank(x) or 0) > 1 for x in total.inputs)
    is_known = rank(node.inputs[0]) is not None
    return is_known and not (is_residual and target_may_meet(Fault.VARIANCES_CANCEL))


def _has_short_rows(node: ir.Node) -> bool:
    shape = None if node.inputs[0] is None else node.inputs[0].shape
    return not shape or not isinstance(length := shape[node.attributes.get_int("axis", -1)], int) or length <= 1024


@dataclass(frozen=True)
class _Detour:
    ops: tuple[str, ...]
    dtype: ir.DataType
    fault: Fault
    careful: Callable[[ir.Node, Term], Sequence[ir.Value]]
    when: Callable[[ir.Node], bool] = lambda node: True


_DETOURS = (
    _Detour(("Clip",), FLOAT, Fault.BOUNDS_DROP_NAN, _between_bounds, _is_models_clamp),
    _Detour(_NORMS, FLOAT, Fault.VARIANCES_CANCEL, _centred_norm, _is_not_for_fusing),
    _Detour(("LogSoftmax",), FLOAT, Fault.LOG_SOFTMAX_ADDS_THE_PEAK, _from_the_peak, _has_short_rows),
    _Detour(("ReduceLogSumExp",), FLOAT, Fault.LOG_SUM_EXP_OVERFLOWS, _log_sum),
    _Detour(("Softmax",), DOUBLE, Fault.FLOAT64_SOFTMAX_IS_FLOAT32, _softmax, _has_short_rows),
)


def take_detours(model: ir.Model) -> None:
    # Before opset 18, a reduction takes its axes in another way.
    detours = {op: x for x in _DETOURS if target_suffers(x.fault) and model.opset_imports[""] >= 18 for op in x.ops}
    nodes = [node for node in model.graph.all_nodes() if node.domain == "" and node.op_type in detours]
    nodes = [x for x in nodes if _DONE not in x.meta and not is_template(x)]
    if nodes:
        infer_types(model)
    # What depends on no input is worked out by the CPU, when the file is loaded.
    varying = varying_values(model.graph) if nodes else set()
    for node in [node for node in nodes if node.outputs[0] in varying]:
        detour, x = detours[node.op_type], node.inputs[0]
        if x is not None and x.dtype == detour.dtype and static_size(x) != 0 and detour.when(node):
            add = Inserter(node, {_DONE: True})
            add.replace(*detour.careful(node, Term(x, add)))
