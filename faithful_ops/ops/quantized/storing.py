"""Working out at export what a kernel computes from weights alone, so that the file holds only the narrow result."""

import numpy as np
import onnx_ir as ir
from onnx.reference.ops import load_op

from faithful_ops.onnx.editing import all_nodes, constant_of, is_weight
from faithful_ops.onnx.graph import node_of
from faithful_ops.onnx.optimizer import EXACT_IN_NUMPY

_STORED = "faithful_ops.stored"
_EXACT = EXACT_IN_NUMPY | {"DequantizeLinear", "QuantizeLinear"}
_OPSET = 19
"""The first for which ONNX's reference has DequantizeLinear."""


def stored(x: ir.Value) -> ir.Value:
    """Mark x to become a weight of the file, whatever its size, if it depends on no input."""
    node_of(x).meta[_STORED] = True
    return x


def _is_fixed(value: ir.Value | None, known: dict[ir.Value, bool]) -> bool:
    if value is None or value.is_graph_input() or (node := value.producer()) is None:
        return value is None or (value.const_value is not None and not value.is_graph_input())
    if value not in known:
        # Nothing is worked out from far away, and an activation is a long way from the inputs.
        known[value] = False
        is_exact = node.op_type == "Constant" or (node.op_type in _EXACT and not node.domain)
        known[value] = is_exact and all(_is_fixed(x, known) for x in node.inputs)
    return known[value]


def _computed(value: ir.Value, known: dict[ir.Value, np.ndarray]) -> np.ndarray:
    if (items := known.get(value, constant_of(value, most=2**63))) is None:
        node = node_of(value)
        inputs = [None if x is None else _computed(x, known) for x in node.inputs]
        with np.errstate(all="ignore"):
            items = load_op("", node.op_type, _OPSET).eval(*inputs, **{k: x.value for k, x in node.attributes.items()})
        known[value] = items = np.asarray(items)
    return items


def fixed_items(value: ir.Value | None) -> np.ndarray | None:
    """The items of a value that is computed from constants alone, by ops that give the same bits everywhere."""
    return _computed(value, {}) if value is not None and _is_fixed(value, {}) else None


def _origin(value: ir.Value) -> ir.Value:
    """The first weight that the value is made from, or else the value."""
    node = value.producer()
    origins = (_origin(x) for x in (node.inputs if node else ()) if x is not None)
    return next(filter(is_weight, origins), value)


def new_weight(model: ir.Model, items: np.ndarray, like: ir.Value) -> ir.Value:
    """An initializer, named after the one that `like` is made from."""
    origin, taken = _origin(like), model.graph.initializers
    names = (f"{origin.name}.{items.dtype}{f'_{k}' if k else ''}" for k in range(len(taken) + 1))
    tensor = ir.tensor(np.asarray(items, order="C"), name=next(name for name in names if name not in taken))
    weight = ir.val(tensor.name, tensor.dtype, items.shape, const_value=tensor)
    weight.metadata_props.update(origin.metadata_props if is_weight(origin) else {})
    model.graph.register_initializer(weight)
    return weight


def store_results(model: ir.Model) -> None:
    fixed: dict[ir.Value, bool] = {}
    for node in all_nodes(model):
        # In this order each answer is known from those before it, so nothing recurses far.
        is_fixed = _is_fixed(node.outputs[0], fixed)
        if node.meta.get(_STORED) and is_fixed and (result := node.outputs[0]).uses() and not result.is_graph_output():
            result.replace_all_uses_with(new_weight(model, _computed(result, {}), result))
