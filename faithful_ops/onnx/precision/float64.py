"""Keeping float64 out of a file whose target lacks it, when only our own kernels asked for it."""

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter, all_nodes
from faithful_ops.onnx.graph import DOUBLE, FLOAT, has_float64
from faithful_ops.onnx.reductions import running_sum
from faithful_ops.onnx.terms import Term
from faithful_ops.onnx.type_inference import TYPE_ATTRIBUTES, infer_types

MODEL_HAS_FLOAT64 = "faithful_ops.model_has_float64"
"""The key in a model's `meta` that says whether the PyTorch model itself has a float64 tensor."""


def _in_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A bound such as 1e300 stays finite, and a floor such as 1e-300 stays above zero."""
    array, limits = tensor.numpy(), np.finfo(np.float32)
    inside = np.copysign(np.clip(np.abs(array), limits.tiny, limits.max), array)
    return ir.tensor(np.where(np.isfinite(array) & (array != 0), inside, array).astype(np.float32), name=tensor.name)


def _demote(value: ir.Value) -> None:
    if value.const_value is not None and value.const_value.dtype == DOUBLE:
        value.const_value = _in_float32(value.const_value)
    if value.dtype == DOUBLE:
        element = ir.TensorType(FLOAT)
        value.type = ir.SequenceType(element) if isinstance(value.type, ir.SequenceType) else element


def demote_float64(model: ir.Model) -> None:
    """Compute in float32 what kernels wrote in float64. Constants have been folded by now, so they lose nothing."""
    if has_float64() or model.meta.get(MODEL_HAS_FLOAT64, True):
        return
    infer_types(model)
    sums = [node for node in all_nodes(model) if node.op_type == "CumSum" and node.outputs[0].dtype == DOUBLE]
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values()):
            _demote(value)
    for node in all_nodes(model):
        for name, attribute in list(node.attributes.items()):
            if attribute.is_ref():
                continue
            if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == DOUBLE:
                node.attributes[name] = ir.AttrTensor(name, _in_float32(attribute.value))
            elif name in (*TYPE_ATTRIBUTES, "stash_type") and attribute.value == DOUBLE:
                node.attributes[name] = ir.AttrInt64(name, FLOAT)
        for value in node.outputs:
            _demote(value)
        source = node.inputs[0] if node.op_type == "Cast" else None
        if source is not None and source.dtype == FLOAT == node.outputs[0].dtype:
            Inserter(node).forward(source)
    for node in sums:
        add = Inserter(node)
        terms, axis = (Term(x, add) for x in node.inputs if x is not None)
        add.replace(running_sum(terms, axis, **node.attributes).value)
