"""Which nodes are replaced by which formula, on which targets."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir

from faithful_ops.onnx.context import context, target_may_meet, target_suffers
from faithful_ops.onnx.editing import HALF_TYPES, Inserter, all_nodes, called_op, constant_of, is_template
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term, infer_types
from faithful_ops.targets.rewrites import formulas

_FLOAT, _BOOL = (ir.DataType.FLOAT,), (ir.DataType.BOOL,)
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_SHORT = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16)
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_SUMS = ("Add", "Sub")
_LINEAR = (*_SUMS, "Div", "Mul")
_DONE = "faithful_ops.respelled"
"""The key in a node's `meta` for the rules that made it. The passes run again if the user optimises later."""


def _always(node: ir.Node) -> bool:
    return True


@dataclass(frozen=True, eq=False)
class _Rule:
    ops: tuple[str, ...]
    types: Collection[ir.DataType]
    """Those of the node's first input."""
    formula: Callable[..., Term | None]
    """It gets the node's inputs and attributes, and may decline."""
    fault: Fault | None = None
    """With none, the rule is for a target that lacks the op."""
    when: Callable[[ir.Node], bool] = _always

    def wanted(self) -> set[tuple[str, ir.DataType]]:
        missing = context().target.missing
        pairs = {(op, dtype) for op in self.ops for dtype in self.types}
        if self.fault is None:
            return {(op, dtype) for op, dtype in pairs if dtype in missing.get(op, ())}
        has_a_detour = self.fault is Fault.BOUNDS_DROP_NAN and target_may_meet(self.fault)
        return pairs if target_suffers(self.fault) and not has_a_detour else set()


def _is_rounded(node: ir.Node) -> bool:
    """Whether a quotient is rounded to a whole number or a half type, where its last bit can decide."""
    users = [last for user in node.successors() for last in (user.successors() if user.op_type in _SUMS else [user])]
    is_cast = any(user.op_type == "Cast" and user.outputs[0].dtype in (*_INTEGERS, *HALF_TYPES) for user in users)
    return is_cast or any(user.op_type in ("Ceil", "Floor", "Round") for user in users)


def _is_no_activation(node: ir.Node) -> bool:
    """Like Relu, ReLU6 stays one node, which a runtime fuses with the layer before it."""
    return not node.metadata_props.get("namespace", "").endswith(("hardtanh.default", "relu6.default"))


def _last_bits_matter(node: ir.Node) -> bool:
    """They decide a rounding to a half type. Otherwise the cube stays for the CPU's fusion of GELU."""
    return not target_may_meet(Fault.POW_THROUGH_LOGARITHMS) or _is_rounded(node)


def _has_a_number(node: ir.Node | None) -> bool:
    return node is not None and node.op_type in _LINEAR and any(constant_of(x, 1) is not None for x in node.inputs)


def _follows_another_constant(node: ir.Node) -> bool:
    """A product and then a sum is the one order that stays as it is."""
    before = [x.op_type for x in node.predecessors() if _has_a_number(x)] if _has_a_number(node) else []
    return any(op in _SUMS or node.op_type in ("Div", "Mul") for op in before)


def _is_no_attention(node: ir.Node) -> bool:
    """There, 0 is what a query with no key must get."""
    return "attention" not in called_op(node)


def _goes_backward(node: ir.Node) -> bool:
    """A plain flip starts at the last item, and is left alone."""
    if len(node.inputs) < 5 or (steps := constant_of(node.inputs[4], most=64)) is None or (steps > 0).all():
        return False
    starts = constant_of(node.inputs[1], most=64)
    return starts is None or bool((starts[steps < 0] != -1).any())


def _gives_short_integers(node: ir.Node) -> bool:
    return node.outputs[0].dtype in _SHORT


def _narrows(node: ir.Node) -> bool:
    source, result = None if node.inputs[0] is None else node.inputs[0].dtype, node.outputs[0].dtype
    return source is not None and result in (*_SHORT, ir.DataType.INT32) and result.itemsize < source.itemsize


def _has_given_groups(node: ir.Node) -> bool:
    """Whether a grouped convolution's weights are computed, or are an input."""
    weights = node.inputs[1]
    return node.attributes.get_int("group", 1) > 1 and weights is not None and weights.const_value is None


def _gives_booleans(node: ir.Node) -> bool:
    return node.outputs[0].dtype == ir.DataType.BOOL


# A formula may use the ops of the rules below its own.
_RULES = (
    _Rule(("Div",), _FLOAT, formulas.true_quotient, Fault.DIVIDES_BY_RECIPROCAL, _is_rounded),
    _Rule(("Mod",), _FLOAT, formulas.float_remainder),
    _Rule(("Mod",), _INTEGERS, formulas.integer_remainder, Fault.INTEGERS_THROUGH_FLOAT32),
    _Rule(("Div",), _INTEGERS, formulas.integer_quotient, Fault.INTEGERS_THROUGH_FLOAT32),
    _Rule(_LINEAR, _FLOAT, formulas.kept_apart, Fault.REGROUPS_CONSTANTS, _follows_another_constant),
    _Rule(("Clip", "Max"), _FLOAT, formulas.with_normal_floor, Fault.FLUSHES_SUBNORMALS),
    _Rule(("Clip", "Max"), _FLOAT, formulas.with_normal_floor, Fault.DIVIDES_BY_RECIPROCAL),
    _Rule(("BitShift",), (ir.DataType.UINT8,), formulas.shifted_byte, Fault.SHORT_INTEGERS_SATURATE),
    _Rule((*_SUMS, "Mul"), _SHORT, formulas.wrapping_around, Fault.SHORT_INTEGERS_SATURATE),
    _Rule(("Cast",), _INTEGERS, formulas.wrapped, Fault.SHORT_INTEGERS_SATURATE, _gives_short_integers),
    _Rule(("Cast",), _INTEGERS, formulas.wrapped, Fault.NARROWING_CASTS_SATURATE, _narrows),
    _Rule(("GatherND",), tuple(ir.DataType), formulas.from_the_front, Fault.GATHER_ND_TAKES_NO_NEGATIVES),
    _Rule(_CONVOLUTIONS, _FLOAT, formulas.kept_from_factors, Fault.SCALES_SHARED_FILTERS, _has_given_groups),
    _Rule(("GatherElements",), tuple(ir.DataType), formulas.cropped, Fault.GATHER_ELEMENTS_NEEDS_EQUAL_SIZES),
    _Rule(("Clip",), _FLOAT, formulas.keeping_nan, Fault.BOUNDS_DROP_NAN, _is_no_activation),
    _Rule(("Exp", "Max", "Min"), _FLOAT, formulas.keeping_nan, Fault.LOSES_NAN),
    _Rule(("Greater",), _FLOAT, lambda a, b: b < a, Fault.LOSES_NAN),
    _Rule(("GreaterOrEqual",), _FLOAT, lambda a, b: b.apply("LessOrEqual", a), Fault.LOSES_NAN),
    _Rule(("Cast",), _FLOAT, lambda x, **_: ~x.equals(0), Fault.LOSES_NAN, _gives_booleans),
    _Rule(("ReduceMax", "ReduceMin"), _FLOAT, formulas.reaching_infinity, Fault.REDUCTIONS_START_FINITE),
    _Rule(("Pad",), tuple(ir.DataType), formulas.circular_pad, Fault.PAD_CANNOT_WRAP),
    _Rule(("Pow",), _FLOAT, formulas.cube, Fault.POW_THROUGH_LOGARITHMS, _last_bits_matter),
    _Rule(("Softmax",), _FLOAT, formulas.nan_for_no_weight, Fault.SOFTMAX_OF_NOTHING_IS_ZERO, _is_no_attention),
    _Rule(("LogSoftmax",), _FLOAT, formulas.log_softmax),
    _Rule(("Round",), _FLOAT, formulas.nearest_whole),
    _Rule(("Sum",), _FLOAT, formulas.total),
    _Rule(("Sign",), (*_FLOAT, *_INTEGERS), formulas.sign),
    _Rule(("IsInf",), _FLOAT, formulas.is_infinite),
    _Rule(("IsNaN",), _FLOAT, lambda x: ~x.equals(x)),
    _Rule(("Abs",), _INTEGERS, lambda x: x.apply("Max", x * -1)),
    _Rule(("Neg",), _INTEGERS, lambda x: x * -1),
    _Rule(("Where",), _BOOL, lambda test, a, b: (test & a).apply("Or", ~test & b), when=_gives_booleans),
    _Rule(("Xor",), _BOOL, lambda a, b: a.apply("Or", b) & ~(a & b)),
    _Rule(("Or",), _BOOL, lambda a, b: ~(~a & ~b)),
    _Rule(("Slice",), (*_FLOAT, *HALF_TYPES), formulas.slice_by_gather, Fault.BACKWARD_SLICES_GO_WRONG, _goes_backward),
    _Rule(("Slice",), (*_BOOL, *_INTEGERS), formulas.slice_by_gather),
    _Rule(("Concat", "Equal", "Squeeze", "Tile", "Transpose", "Trilu"), _BOOL, formulas.through_integers),
)


def _apply(rule: _Rule, node: ir.Node) -> None:
    add, inputs = Inserter(node, {_DONE: {*node.meta.get(_DONE, ()), rule}}), list(node.inputs)
    while inputs[-1] is None:
        inputs.pop()
    terms = [Term(x, add) for x in inputs if x is not None and x.dtype is not None]
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    if len(terms) == len(inputs) and (result := rule.formula(*terms, **attributes)) is not None:
        add.forward(result.value)


def respell(model: ir.Model) -> None:
    rules = [(rule, wanted) for rule in _RULES if (wanted := rule.wanted())]
    if rules:
        infer_types(model)
    for rule, wanted in rules:
        for node in all_nodes(model):
            first = node.inputs[0] if node.inputs and node.domain == "" else None
            is_wanted = first is not None and (node.op_type, first.dtype) in wanted
            if is_wanted and not is_template(node) and rule not in node.meta.get(_DONE, ()) and rule.when(node):
                _apply(rule, node)


def _halves_without_casts() -> list[ir.DataType]:
    if target_suffers(Fault.DROPS_HALF_ROUNDINGS):
        return [ir.DataType.FLOAT16, ir.DataType.BFLOAT16]
    return [] if context().target.has_type(ir.DataType.BFLOAT16) else [ir.DataType.BFLOAT16]


def round_by_arithmetic(model: ir.Model) -> None:
    """Round a float32 value before its Cast to a half type. What widens it again reads the rounded value."""
    if not (halves := _halves_without_casts()):
        return
    infer_types(model)
    for node in all_nodes(model):
        x = node.inputs[0] if node.op_type in ("Cast", "CastLike") and _DONE not in node.meta else None
        if x is None or (half := node.outputs[0].dtype) not in halves or x.dtype in (half, None, *_BOOL):
            continue
        rounded = formulas.round_to_half(Term(x, Inserter(node)).to(ir.DataType.FLOAT), half).value
        rounded.shape = x.shape
        node.replace_input_with(0, rounded)
        node.meta[_DONE] = set()
        for user in node.outputs[0].consumers():
            if user.op_type == "Cast" and user.outputs[0].dtype == ir.DataType.FLOAT:
                user.op_type = "Identity"
                user.attributes.clear()
                user.replace_input_with(0, rounded)
