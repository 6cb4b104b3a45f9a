"""Taking the casts off the half-precision ops that the target itself rounds as eager does.

Before: Cast(Relu(Add(Cast(a), Cast(b)))), in float32 inside. After: Relu(Add(a, b)).
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.context import context
from faithful_ops.onnx.control_flow import with_results
from faithful_ops.onnx.editing import Inserter, all_nodes, constant_of
from faithful_ops.onnx.graph import FLOAT, HALF_TYPES, const, fits_type, typed
from faithful_ops.onnx.precision.rounding import MOVES, is_models_cast, widened_from
from faithful_ops.onnx.type_inference import infer_types

# These only choose among their operands or change a sign, so a rounding may come before them or after.
_CHOICES = MOVES | {"Abs", "Clip", "Max", "MaxPool", "Min", "Neg", "Pad", "ReduceMax", "ReduceMin", "Relu"}
_CHOICES |= {"Tile", "Trilu", "Where"}
_TESTS = ("ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less", "LessOrEqual")
_LARGEST_CONSTANT = 2**20


def _wide_inputs(node: ir.Node) -> Iterator[ir.Value]:
    return (x for x in node.inputs if x is not None and x.dtype == FLOAT)


def _leads_to_a_product(node: ir.Node) -> bool:
    passing = (user for user in node.successors() if user.op_type in MOVES | {"Cast"})
    return any(user.op_type == "MatMul" for user in node.successors()) or any(map(_leads_to_a_product, passing))


class _Narrowing:
    """Finds, for float32 values, the nodes that give them in one half type."""

    def __init__(self, dtype: ir.DataType, opset: int) -> None:
        self.dtype = dtype
        self.ops = {op for (op, half), first in context().target.half_ops.items() if half == dtype and first <= opset}
        self._exact: dict[ir.Value, bool] = {}
        self._twins: dict[ir.Value, ir.Value] = {}

    def _is_coarse_softmax(self, node: ir.Node) -> bool:
        """Only attention weights are left to such a kernel, since eager rounds those on their way too.

        ONNX defines a softmax step by step in the tensor's type, which in bfloat16 may be off by 1%. And the kernel
        for many rows of 1,025 to 2,048 items rounds each item's distance from the largest.
        """
        shape = None if node.inputs[0] is None else node.inputs[0].shape
        length = shape[node.attributes.get_int("axis", -1)] if shape else None
        return self.dtype == ir.DataType.BFLOAT16 or not isinstance(length, int) or 1024 < length <= 2048

    def _runs(self, node: ir.Node) -> bool:
        if node.op_type == "Softmax" and self._is_coarse_softmax(node) and not _leads_to_a_product(node):
            return False
        # A Gemm rounds its factors to the tensors' type.
        factors = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta") if node.op_type == "Gemm")
        if not all(fits_type(factor, self.dtype) for factor in factors):
            return False
        # This form of Gelu has a kernel of its own, which works in the half type.
        if node.op_type == "Gelu" and node.attributes.get_string("approximate") == "tanh":
            return False
        others_unread = node.op_type == "Split" or not any(x.uses() or x.is_graph_output() for x in node.outputs[1:])
        typed = all(x is None or x.dtype is not None for x in node.inputs)
        return node.domain == "" and node.op_type in self.ops and others_unread and typed

    def is_exact(self, value: ir.Value) -> bool:
        """Whether it holds half values already."""
        if value not in self._exact:
            node = value.producer()
            if (array := constant_of(value, _LARGEST_CONSTANT)) is not None:
                with np.errstate(over="ignore"):
                    exact = np.array_equal(array.astype(self.dtype.numpy()).astype(np.float32), array, equal_nan=True)
            elif node is not None and node.op_type in _CHOICES:
                exact = self.takes_halves(node)
            else:
                exact = widened_from(value, self.dtype) is not None
            self._exact[value] = exact
        return self._exact[value]

    def takes_halves(self, node: ir.Node) -> bool:
        return self._runs(node) and all(map(self.is_exact, _wide_inputs(node)))

    def rounds_once(self, value: ir.Value) -> bool:
        """Whether half ops give it with one rounding, and nothing else needs it in float32."""
        if self.is_exact(value) or constant_of(value, 1) is not None:
            return True
        node, readers = value.producer(), [user for user in value.consumers() if user.op_type != "Shape"]
        if node is None or len(readers) > 1 or value.is_graph_output() or not self._runs(node):
            return False
        return all(map(self.rounds_once, _wide_inputs(node))) if node.op_type in _CHOICES else self.takes_halves(node)

    def twin(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        if (array := constant_of(value, _LARGEST_CONSTANT)) is not None:
            return const(array, self.dtype, Inserter(reader))
        if (source := widened_from(value, self.dtype)) is not None:
            self._twins[value] = source
        elif value not in self._twins and (node := value.producer()) is not None:
            outputs = node.outputs if node.op_type == "Split" else node.outputs[:1]
            half = Inserter(node)(node.op_type, *self.narrow_inputs(node), **node.attributes)
            for wide, narrow in zip(outputs, with_results(half, len(outputs)), strict=True):
                self._twins[wide] = typed(narrow, self.dtype, wide.shape)
        for user in value.consumers():
            if user.op_type == "Shape":
                user.replace_input_with(0, self._twins[value])
        return self._twins[value]

    def narrow_inputs(self, node: ir.Node) -> list[ir.Value | None]:
        return [self.twin(x, node) if x is not None and x.dtype == FLOAT else x for x in node.inputs]


def keep_halves_native(model: ir.Model) -> None:
    if not context().target.half_ops:
        return
    present = {x.dtype for node in all_nodes(model) for x in (*node.inputs, *node.outputs) if x is not None}
    for dtype in (half for half in HALF_TYPES if half in present):
        infer_types(model)
        narrowing = _Narrowing(dtype, model.opset_imports[""])
        for node in all_nodes(model):
            wide = list(_wide_inputs(node))
            if node.op_type == "Cast" and node.outputs[0].dtype == dtype and wide and not is_models_cast(node):
                if narrowing.rounds_once(wide[0]):
                    Inserter(node).forward(narrowing.twin(wide[0], node))
            elif node.op_type in _TESTS and wide and narrowing.takes_halves(node):
                for index, x in enumerate(narrowing.narrow_inputs(node)):
                    node.replace_input_with(index, x)
