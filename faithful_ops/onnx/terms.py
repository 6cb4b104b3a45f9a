"""Element types for the values that lack them, and values with Python's operators, for passes that write formulas."""

import functools
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter, all_nodes, is_template

_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype")


@functools.cache
def _formal_types(op_type: str) -> tuple[list[str], list[str], dict[str, ir.DataType]]:
    """The type parameters of an op's inputs and outputs, and those that can be one type only."""
    schema = onnx.defs.get_schema(op_type)
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    inputs, outputs = ([formal.type_str for formal in formals] for formals in (schema.inputs, schema.outputs))
    only = {name: types[0] for name in outputs if len(types := allowed.get(name, [name])) == 1}
    return inputs, outputs, {name: ir.DataType[text[7:-1].upper()] for name, text in only.items() if text[:3] == "ten"}


def _result_type(node: ir.Node, index: int) -> ir.DataType | None:
    attributes = node.attributes
    if node.op_type in ("Constant", "ConstantOfShape"):
        name = next(iter(attributes), "value_float")
        return attributes[name].value.dtype if name == "value" else ir.DataType["FLOAT" if "float" in name else "INT64"]
    if node.op_type == "If":
        return attributes["then_branch"].value.outputs[index].dtype
    if node.op_type in ("Loop", "Scan"):
        return attributes["body"].value.outputs[index + (node.op_type == "Loop")].dtype
    if named := next((attributes[name].value for name in _TYPE_ATTRIBUTES if name in attributes), None):
        return ir.DataType(named)
    inputs, outputs, fixed = _formal_types(node.op_type)
    formal = outputs[min(index, len(outputs) - 1)]
    alike = (x for i, x in enumerate(node.inputs) if x is not None and inputs[min(i, len(inputs) - 1)] == formal)
    return fixed.get(formal) or next((x.dtype for x in alike if x.dtype), None)


def _give_types(node: ir.Node) -> None:
    if node.domain != "" or "Sequence" in node.op_type or is_template(node):
        return
    for index, value in enumerate(node.outputs):
        if value.type is None and (dtype := _result_type(node, index)):
            value.dtype = dtype


def infer_types(model: ir.Model) -> None:
    """Only the optimiser types the values inside a translation, and it may not have run."""
    for node in all_nodes(model):
        _give_types(node)


Operand: TypeAlias = "Term | float"


@dataclass(frozen=True)
class Term:
    """A typed value. What is computed from it goes in front of one node. A Python number beside it takes its type."""

    value: ir.Value
    add: Inserter

    @property
    def dtype(self) -> ir.DataType:
        assert self.value.dtype is not None
        return self.value.dtype

    def _made(self, op_type: str, *inputs: Any, **attributes: Any) -> "Term":
        value = self.add(op_type, *inputs, **attributes)
        _give_types(value.producer())  # type: ignore[arg-type]
        return Term(value, self.add)

    def like(self, other: "Operand | list[int]") -> "Term":
        if isinstance(other, Term):
            return other
        return self._made("Constant", value=ir.tensor(np.array(other, self.dtype.numpy())))

    def apply(self, op_type: str, *others: Operand, **attributes: Any) -> "Term":
        return self._made(op_type, self.value, *(self.like(x).value for x in others), **attributes)

    def along(self, op_type: str, *indices: Any, **attributes: Any) -> "Term":
        """Apply an op whose other inputs are axes or indices."""
        return self._made(op_type, self.value, *indices, **attributes)

    def to(self, dtype: ir.DataType) -> "Term":
        return self if dtype == self.dtype else self.apply("Cast", to=dtype)

    def unless(self, condition: "Term", other: Operand) -> "Term":
        """`other` where the condition holds. A -0 is kept only in self: see Fault.WHERE_DROPS_ZERO_SIGN."""
        return condition.apply("Where", self.like(other), self)

    def equals(self, other: Operand) -> "Term":
        return self.apply("Equal", other)

    def __lt__(self, other: Operand) -> "Term":
        return self.apply("Less", other)

    def __gt__(self, other: Operand) -> "Term":
        return self.like(other) < self

    def __invert__(self) -> "Term":
        return self.apply("Not")

    def __and__(self, other: "Term") -> "Term":
        return self.apply("And", other)

    def __abs__(self) -> "Term":
        return self.apply("Abs")

    def __add__(self, other: Operand) -> "Term":
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> "Term":
        return self.apply("Sub", other)

    def __mul__(self, other: Operand) -> "Term":
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> "Term":
        return self.apply("Div", other)

    def leading(self, bits: int) -> "Term":
        """A float32 under 2^(103 + bits), rounded to so many significant bits, ties to even: Veltkamp's split.

        The product is exact, so it does not matter whether a runtime fuses it with the sum.
        """
        spread = self * 2.0 ** (24 - bits) + self
        return spread - (spread - self)
