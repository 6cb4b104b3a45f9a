"""Formulas on a broadcast operand. OpenVINO's compiler keeps each value of a row in a register of its own.

    h = high(b); l = b - h; y = a - q * h - q * l    ->    b = Where(a < a, b, b); h = high(b); ...

A value is narrow if it is the same all along the last axis. The compiler works out the narrow values before its loop
over that axis, and fails if they leave it too few registers. The Where gives b the shape of a, so only b stays narrow.
"""

import onnx_ir as ir

from faithful_ops.onnx.editing import POINTWISE, Inserter, all_nodes, constant_of, is_template
from faithful_ops.onnx.graph import FLOAT, node_of
from faithful_ops.onnx.type_inference import infer_types
from faithful_ops.targets.workaround import Step, reproducer, workaround

_FUSED = POINTWISE | {"Ceil", "Erf", "Floor", "Round", "Xor"}
_CROWD = 3
"""An operand is widened if so many narrow values come from it. A norm's mean and scale are then left alone."""
_NAMES = "cdefghijklmnopqr"
_PRODUCTS = " ".join(f"k{x} = Constant<value_float = {i}.5>() {x} = Mul(b, k{x})" for i, x in enumerate(_NAMES))


def _operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are broadcast against one another."""
    return [x for x in node.inputs[: 1 if node.op_type in ("CastLike", "Clip") else None] if x is not None]


def _is_narrow(x: ir.Value) -> bool:
    return constant_of(x, most=1) is not None or (x.shape is not None and x.shape[-1:] in ((), (1,)))


def _wide_sources(nodes: list[ir.Node]) -> dict[ir.Value, ir.Value]:
    """For each wide value, the first wide input of its formula, float32 if there is one. Its shape fits the value's."""
    made = {node.outputs[0] for node in nodes}
    leaves = dict.fromkeys(x for node in nodes for x in _operands(node) if x not in made and not _is_narrow(x))
    rank = {x: (x.dtype != FLOAT, index) for index, x in enumerate(leaves)}
    sources = {x: x for x in leaves}
    for node in nodes:
        if wide := [sources[x] for x in _operands(node) if x in sources]:
            sources[node.outputs[0]] = min(wide, key=rank.__getitem__)
    return sources


def _crowding(nodes: list[ir.Node], sources: dict[ir.Value, ir.Value]) -> set[ir.Value]:
    """The last narrow values from which a crowd of those that wide nodes read can all be computed."""
    held: dict[ir.Value, set[ir.Value]] = {}
    crowding: set[ir.Value] = set()

    def settled(x: ir.Value) -> set[ir.Value]:
        if len(held.get(x, ())) < _CROWD or x.dtype != FLOAT:
            return held.get(x, set())
        crowding.add(x)
        return {x}

    for node in reversed(nodes):
        result = node.outputs[0]
        for x in _operands(node):
            if x not in sources and constant_of(x, most=1) is None:
                held.setdefault(x, set()).update({x} if result in sources else settled(result))
    for x in held:
        settled(x)
    return crowding


def _widen(nodes: list[ir.Node]) -> None:
    sources = _wide_sources(nodes)
    crowding = _crowding(nodes, sources)
    affected, widened = set(crowding), dict[tuple[ir.Value, ir.Value], ir.Value]()

    def wide(x: ir.Value, source: ir.Value, add: Inserter) -> ir.Value:
        if x in affected and (x, source) not in widened:
            if x in crowding:
                widened[x, source] = add("Where", add("Less", source, source), x, x)
            else:
                node = node_of(x)
                operands = [wide(y, source, add) for y in _operands(node)]
                widened[x, source] = add(node.op_type, *operands, *node.inputs[len(operands) :], **node.attributes)
        return widened.get((x, source), x)

    for node in nodes:
        source = sources.get(node.outputs[0])
        if source is None and affected.intersection(_operands(node)):
            affected.add(node.outputs[0])
        elif source is not None and source.dtype == FLOAT:
            for index, x in enumerate(_operands(node)):
                node.replace_input_with(index, wide(x, source, Inserter(node)))


@workaround(">=2026.5", Step.COMPILER, on="avx2")
@reproducer(f"(float[3, 40] a, float[3, 1] b) => (y) {{{_PRODUCTS} y = Max(a, {', '.join(_NAMES)})}}")
def widen_operands(model: ir.Model) -> None:
    """An atan2 or a floor division by a broadcast operand would not compile."""
    infer_types(model)
    by_graph: dict[object, list[ir.Node]] = {}
    for node in all_nodes(model):
        if node.domain == "" and node.op_type in _FUSED and not is_template(node):
            by_graph.setdefault(node.graph, []).append(node)
    for nodes in by_graph.values():
        _widen(nodes)
