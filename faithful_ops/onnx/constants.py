"""Where constants are stored: a large one once, however many kernels made it, and a small one where it is read."""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass, LiftSubgraphInitializersToMainGraphPass

from faithful_ops.onnx import private
from faithful_ops.onnx.editing import constant_of, is_weight
from faithful_ops.onnx.names import name_values

# onnxscript's optimiser merges constants up to this size itself.
SMALL = 1024
_FEW, _MOST_COPIED = 16, 2**18


def _merge_equal(graph: ir.Graph, most: float) -> None:
    """onnx_ir's own pass would merge weights too, which a user may replace one by one."""
    shared: dict[tuple[object, ...], ir.Value] = {}
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is None or is_weight(value) or value.is_graph_input() or value.is_graph_output():
            continue
        if SMALL < tensor.size <= most:
            first = shared.setdefault((tensor.dtype, tuple(tensor.shape), tensor.tobytes()), value)
            if first is not value:
                value.replace_all_uses_with(first)
                del graph.initializers[name]


def share_constants(model: ir.Model) -> None:
    """Merge equal Constant nodes, in subgraphs too, into one initializer, which can also go to external data."""
    name_values(model)  # An initializer takes the name of its node's result, and merged bodies repeat those.
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=SMALL + 1)(model)
    LiftSubgraphInitializersToMainGraphPass()(model)
    _merge_equal(model.graph, math.inf)


def share_folded_constants(model: ir.Model) -> None:
    """The optimiser folds each call's ops on a shared constant anew."""
    _merge_equal(model.graph, private.fold_input_limit)


def _copy_of(value: ir.Value, items: np.ndarray, suffix: str) -> ir.Value:
    tensor = ir.tensor(items, value.dtype, name := f"{value.name}_{suffix}")
    return ir.val(name, tensor.dtype, items.shape, const_value=tensor)


def sink_small_constants(model: ir.Model) -> None:
    """Give each branch and Loop body its own copy of the small constants that it reads from the main graph."""
    for value in list(model.graph.initializers.values()):
        if (items := constant_of(value, _FEW)) is None or is_weight(value):
            continue
        copies: dict[ir.Graph, ir.Value] = {}
        for node, index in list(value.uses()):
            if (graph := node.graph) is None or graph is model.graph:
                continue
            if graph not in copies:
                copies[graph] = _copy_of(value, items, f"copy_{len(copies)}")
                graph.register_initializer(copies[graph])
            node.replace_input_with(index, copies[graph])


def copy_loop_starts(model: ir.Model) -> None:
    """A runtime may keep a constant where the Loop that it starts wants it, and not copy it for readers in a body."""
    for value in list(model.graph.initializers.values()):
        uses = list(value.uses())
        starts = [(node, index) for node, index in uses if node.op_type == "Loop" and index > 1]
        is_read_inside = any(node.graph is not model.graph and (node, index) not in starts for node, index in uses)
        items = constant_of(value, _MOST_COPIED) if starts and is_read_inside and not is_weight(value) else None
        if items is not None:
            model.graph.register_initializer(copy := _copy_of(value, items, "start"))
            for node, index in starts:
                node.replace_input_with(index, copy)
