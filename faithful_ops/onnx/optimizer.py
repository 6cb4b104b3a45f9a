"""onnxscript's optimiser, with only the rewrites that keep every result. docs/accuracy.md gives the reasons.

The rules are listed by name, so one that a later onnxscript adds does not run until it has been read.
"""

import copy
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as ir_passes
from onnxscript import rewriter
from onnxscript.rewriter import onnx_fusions
from onnxscript.rewriter.rules import common as stock

from faithful_ops.onnx import private
from faithful_ops.onnx.context import context
from faithful_ops.onnx.editing import (
    IDENTITIES,
    all_nodes,
    called_op,
    constant_of,
    constant_sides,
    is_exactly,
    is_random,
    is_weight,
)
from faithful_ops.onnx.graph import HALF_TYPES
from faithful_ops.onnx.guards import MARK
from faithful_ops.onnx.marks import CHECK_MARK, PRODUCT_MARK


class _RemoveExactNoOps(ir.passes.InPlacePass):
    """onnxscript's own rules take any constant within 1e-5 of the identity."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for node in all_nodes(model):
            if node.domain != "" or node.op_type not in IDENTITIES:
                continue
            for side in constant_sides(node):
                value = constant_of(node.inputs[side], most=1)
                if value is not None and not value.ndim and is_exactly(value, IDENTITIES[node.op_type]):
                    node.op_type, modified = "Identity", True
                    node.replace_input_with(0, node.inputs[1 - side])
                    node.resize_inputs(1)
                    break
        return ir.passes.PassResult(model, modified)


def _remove_idle_reshapes(model: ir.Model) -> None:
    """Merging two Reshapes can leave one that changes nothing."""
    for node in all_nodes(model):
        x = node.inputs[0] if node.op_type == "Reshape" and MARK not in node.metadata_props else None
        sizes = None if x is None else constant_of(node.inputs[1], most=64)
        is_idle = x is not None and sizes is not None and x.shape == sizes.tolist()
        if x is not None and is_idle and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(x)


def _only_where(rule: Any, is_wanted: Callable[[ir.Node], bool]) -> Any:
    """onnxscript tries every rule at every node, and a rule with two results walks the whole graph each time."""

    def try_rewrite(model: ir.Model, graph: ir.Graph, node: ir.Node, **options: Any) -> Any:
        return rule.try_rewrite(model, graph, node, **options) if is_wanted(node) else None

    quick = copy.copy(rule)
    quick.try_rewrite = try_rewrite
    return quick


def only_at_its_op(rule: Any) -> Any:
    ends_in = private.pattern_of(rule).output_nodes[0].op_identifier()
    return rule if ends_in is None else _only_where(rule, lambda node: node.op_type == ends_in[1])


def _guarded(rule: Any, is_safe: Callable[[ir.Node], bool]) -> Any:
    """A stock rule that first asks `is_safe` of the node that it starts from, and leaves a guard's nodes alone."""

    def check(self: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
        is_guard = any({MARK, CHECK_MARK} & node.metadata_props.keys() for node in context.nodes)
        return not is_guard and rule.check(self, context, *args, **kwargs)

    guarded: Any = type(rule.__name__, (rule,), {"check": check})
    return _only_where(guarded.rule(), is_safe)


def _input_size(node: ir.Node, axis: int) -> int | None:
    shape = None if node.inputs[0] is None else node.inputs[0].shape
    return size if shape and isinstance(size := shape[axis], int) else None


def _is_first_half(node: ir.Node) -> bool:
    """Split gives an odd item to the first half, where the slices gave it to the second."""
    start, end = (constant_of(bound, most=1) for bound in node.inputs[1:3])
    return start is not None and end is not None and start.item() == 0 and 2 * end.item() == _input_size(node, -1)


def _only_overwrites(node: ir.Node) -> bool:
    return node.attributes.get_string("reduction", "none") == "none" and _input_size(node, 0) is not None


def _is_not_empty(node: ir.Node) -> bool:
    """The Reshape rules write a -1 into a shape, which means nothing beside a size of zero."""
    return 0 not in (node.outputs[0].shape or ())


def _safe_rules() -> list[Any]:
    return [
        stock.dropout_zero_rule,
        stock.dropout_inference_rule,
        stock.collapse_slice_rule,
        stock.collapse_slice2_rule,
        _guarded(private.MaterializeReshapeShape, _is_not_empty),
        stock.successive_relu_rule,
        stock.no_op_cast_rule,
        stock.no_op_expand_rule,
        _guarded(private.ReshapeReshape, _is_not_empty),
        _guarded(private.SlicesSplit, _is_first_half),
        stock.no_op_transpose_rule,
        stock.transpose_transpose_rule,
        stock.unsqueeze_unsqueeze_rule,
        stock.squeeze_reshape_1d_rule,
        stock.no_op_dynamic_scatter_nd_rule,
        _guarded(private.ScatterAllStatic, _only_overwrites),
        stock.normalize_pad_format_conv_rule,
        stock.normalize_pad_format_conv_integer_rule,
        stock.fuse_pad_into_conv_rule,
        stock.remove_optional_bias_from_conv_rule,
        stock.remove_optional_bias_from_conv_transpose_rule,
        stock.remove_optional_bias_from_qlinear_conv_rule,
        stock.remove_optional_bias_from_gemm_rule,
    ]


# Folding runs a node in NumPy. These give there what they give in any runtime, to the bit.
EXACT_IN_NUMPY = frozenset({
    "Abs", "Add", "And", "ArgMax", "ArgMin", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor",
    "Cast", "CastLike", "Ceil", "Clip", "Compress", "Concat", "Div", "Equal", "Expand", "EyeLike", "Flatten",
    "Floor", "Gather", "GatherElements", "GatherND", "Greater", "GreaterOrEqual", "Identity", "IsInf", "IsNaN",
    "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg", "NonZero", "Not", "Or", "Pad", "Reciprocal",
    "ReduceMax", "ReduceMin", "Relu", "Reshape", "Round", "ScatterElements", "ScatterND", "Shape", "Sign", "Size",
    "Slice", "Sqrt", "Squeeze", "Sub", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where", "Xor",
})  # fmt: skip


def _should_fold(node: ir.Node) -> bool | None:
    """False to leave a node on constants to the runtime, None for onnxscript's own size limits."""
    types = [x.const_value.dtype for x in node.inputs if x is not None and x.const_value is not None]
    # A factor's float64 copy is made when the file is loaded, so that it is stored once.
    if is_random(node) or (node.op_type == "Cast" and PRODUCT_MARK in node.metadata_props):
        return False
    # A half-precision weight stays stored in its own type. The fusion of a group norm needs its few as constants.
    if node.op_type == "Cast" and types[0] in HALF_TYPES and is_weight(node.inputs[0]):
        return None if "group_norm" in called_op(node) and context().target.half_ops else False
    if node.op_type in EXACT_IN_NUMPY or not any(dtype.is_floating_point() for dtype in types):
        return None
    # Runtimes lack many float64 kernels, so there a constant is better than a file that does not load.
    return None if ir.DataType.DOUBLE in types else False


def _safe_folding() -> Any:
    class SafeFolding(private.FoldConstantsPass):
        def process_node(self, node: ir.Node, *args: Any, **kwargs: Any) -> Any:
            if node.op_type == "SplitToSequence" and len(node.inputs) > 1:
                split = node.inputs[1]
                # onnxscript crashes on a chunk size that is known only at run time.
                if split is not None and split.const_value is None and split.shape == ir.Shape([]):
                    return None
            if node.op_type == "Abs" and node.inputs[0] is not None:
                source = node.inputs[0].producer()
                # It takes a sum of sizes to be positive, though one of the terms may be a negative constant.
                if source is not None and source.op_type != "Shape" and node.inputs[0].dtype == ir.DataType.INT64:
                    self._state.symbolic_value_map.pop(node.inputs[0], None)
            if node.op_type == "Identity" and (outer := node.inputs[0]) is not None and outer.graph is not node.graph:
                # It gives the input its result's shape, which may hold only where this branch runs.
                shape, result = outer.shape, super().process_node(node, *args, **kwargs)
                outer.shape = shape
                return result
            return super().process_node(node, *args, **kwargs)

    limits = {"input_size_limit": private.fold_input_limit, "output_size_limit": private.fold_output_limit}
    return SafeFolding(shape_inference=True, should_fold=_should_fold, **limits)


def optimize(model: ir.Model) -> None:
    simplify = ir.passes.PassManager(
        [
            _safe_folding(),
            _RemoveExactNoOps(),
            rewriter.RewritePass([only_at_its_op(rule) for rule in _safe_rules()]),
            ir_passes.RemoveUnusedNodesPass(),
            ir_passes.RemoveUnusedFunctionsPass(),
            ir_passes.RemoveUnusedOpsetsPass(),
        ],
        steps=2,
        early_stop=True,
    )
    ir.passes.Sequential(
        ir_passes.InlinePass(),
        simplify,
        ir_passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        ir_passes.LiftSubgraphInitializersToMainGraphPass(),
        ir_passes.DeduplicateInitializersPass(),
        ir_passes.CommonSubexpressionEliminationPass(),
        ir_passes.OutputFixPass(),
        ir_passes.NameFixPass(),
    )(model)
    _remove_idle_reshapes(model)
    # The opset 23 fusions swallow the casts between ops, and with them the roundings.
    if not any(value.dtype in HALF_TYPES for node in all_nodes(model) for value in node.outputs):
        onnx_fusions.fuse(model)
