"""The forms in which optimisers know a float16 transformer, for a target that computes in that type."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript.rewriter import onnx_fusions

from faithful_ops.onnx.context import context
from faithful_ops.onnx.editing import Inserter, all_nodes, at_each, called_op, is_weight
from faithful_ops.onnx.graph import FLOAT, typed
from faithful_ops.onnx.patterns import made_by, operand_of, readers_of
from faithful_ops.onnx.precision.rounding import MOVES

_FLOAT16 = ir.DataType.FLOAT16


def _attends(node: ir.Node) -> bool:
    readers = readers_of(node.outputs[0], ("Cast", "Where", *MOVES)) if node.op_type == "Softmax" else []
    return node.op_type == "Attention" or any(reader.op_type == "MatMul" for reader in readers)


def add_biases_apart(model: ir.Model) -> None:
    """Before: Reshape(Gemm(Flatten(x), w, b)). After: Add(MatMul(x, Transpose(w)), b), which rounds once more."""
    if not any(map(_attends, all_nodes(model))):
        return
    for node in all_nodes(model):
        gemm = made_by(node.inputs[0], "Gemm", past=()) if node.op_type == "Reshape" else None
        if gemm is None or not all(called_op(x) == "aten.linear.default" for x in (node, gemm)):
            continue
        if (x := operand_of(gemm.inputs[0], "Flatten")) is not None and x.dtype == _FLOAT16:
            add, (weight, bias) = Inserter(node), gemm.inputs[1:]
            add.replace(add("Add", add("MatMul", x, add("Transpose", weight, perm=[1, 0])), bias))


@at_each("Cast")
def widen_biases_of_gelus(node: ir.Node) -> None:
    """Before: Gelu(Cast(Add(MatMul(...), b))), for a Gelu in float32. After: Gelu(Add(Cast(MatMul(...)), b))."""
    total = made_by(node.inputs[0], "Add", past=()) if called_op(node) == "aten.gelu.default" else None
    if total is None or called_op(total) != "aten.linear.default" or (graph := node.graph) is None:
        return
    (product, bias), (result,) = total.inputs, total.outputs
    if result.dtype != _FLOAT16 or len(result.uses()) > 1 or result.is_graph_output() or not context().target.half_ops:
        return
    if bias is not None and is_weight(bias) and bias.const_value is not None and not bias.is_graph_input():
        tensor = ir.tensor(bias.const_value.numpy().astype(np.float32), name=f"{result.name}_bias")
        graph.register_initializer(wide := ir.val(tensor.name, FLOAT, bias.shape, const_value=tensor))
        add = Inserter(total)
        Inserter(node).replace(add("Add", typed(add("Cast", product, to=FLOAT), FLOAT, result.shape), wide))


def fuse_float16(model: ir.Model) -> None:
    """The fusions of opset 23. Each of their kernels works in float32, so it only leaves out roundings."""
    types = {value.dtype for node in all_nodes(model) for value in node.outputs}
    is_float16 = _FLOAT16 in types and ir.DataType.BFLOAT16 not in types
    if context().target.half_ops and is_float16 and model.opset_imports[""] >= 23:
        RemoveUnusedNodesPass()(model)  # A pattern must have no other readers.
        onnx_fusions.fuse(model)
