"""The sign of a zero that the model's `where` picks, in the places where it can change a number."""

import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter, at_each, called_op, constant_of
from faithful_ops.onnx.precision.rounding import MOVES
from faithful_ops.onnx.terms import Term

_KEEP_THE_SIGN = MOVES | {"Cast", "Clip", "Div", "Mul", "Neg", "Sqrt", "Where"}
_IS_KEPT = "faithful_ops.keeps_zeros"


def _reaches_a_divisor(value: ir.Value) -> bool:
    """Our `atan2`, `copysign` and `signbit` read the sign by a division too."""
    todo, seen = [value], set()
    while todo:
        for node, index in todo.pop().uses():
            if node.op_type == "Reciprocal" or (node.op_type, index) == ("Div", 1):
                return True
            if node.op_type in _KEEP_THE_SIGN and node not in seen:
                seen.add(node)
                todo += node.outputs
    return False


def _may_be_negative_zero(value: ir.Value) -> bool:
    items = constant_of(value, most=1024)
    return items is None or bool(((items == 0) & (items.astype(float).view("i8") < 0)).any())


@at_each("Where")
def keep_negative_zeros(node: ir.Node) -> None:
    """Only a Where's second choice keeps a -0, so the choices are swapped. The runtime would undo a Not."""
    (test, first, second), result = node.inputs, node.outputs[0]
    if not called_op(node).startswith(("aten.where", "aten.masked_fill")) or _IS_KEPT in node.meta:
        return
    if test is None or first is None or second is None or result.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return
    if not _reaches_a_divisor(result) or not any(map(_may_be_negative_zero, (first, second))):
        return
    add = Inserter(node, {_IS_KEPT: True})
    numbers = Term(add("Cast", test, to=ir.DataType.FLOAT), add)
    kept = [add("Where", (numbers > 0).value, first, second), add("Where", (numbers < 1).value, second, first)]
    if not _may_be_negative_zero(first) or not _may_be_negative_zero(second):
        return add.replace(kept[_may_be_negative_zero(first)])
    # The two are equal, but one may have lost the sign of its zero. This sum is -0 if either is.
    kept[0].dtype = result.dtype
    zero = add("Neg", add("Add", *(add("Neg", x) for x in kept)))
    return add.replace(add("Where", (abs(Term(kept[0], add)) > 0).value, kept[0], zero))
