"""The ONNX nodes for the model's own branches and checks.

The exporter translates one flat list of nodes. So each side of a branch begins with a `start`, and `choose`, which
follows both, moves their nodes into an If. A check gives an INT64 zero, on which a result is made to depend.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import sympy
from onnxscript import evaluator

from faithful_ops.onnx.checks import require_zero
from faithful_ops.onnx.context import context
from faithful_ops.onnx.control_flow import with_results
from faithful_ops.onnx.graph import BOOL, INT64, cast, const, node_of, op
from faithful_ops.onnx.guards import MARK
from faithful_ops.onnx.size_formulas import value_of


def start() -> ir.Value:
    return const(0)


def copy(x: ir.Value) -> ir.Value:
    return op.Identity(x)


def zeros(dtype: ir.DataType, sizes: Sequence[int], delay: ir.Value | None = None) -> ir.Value:
    shape = const(sizes) if delay is None else op.Add(const(sizes), delay)
    return op.Expand(const(0, dtype), shape)


def failing(results: Sequence[Callable[..., ir.Value]], is_many: bool, rule: str) -> Any:
    # A runtime that folded a constant here would fail to load the file.
    one = op.Cast(op.RandomUniform(shape=[1], low=1.0, high=1.5), to=INT64)
    zero = require_zero(op.Squeeze(one), rule)
    return [make(zero) for make in results] if is_many else results[0](zero)


def on_sizes(formula: sympy.Basic, axes: Mapping[sympy.Symbol, int | None], *inputs: ir.Value) -> ir.Value:
    """Each symbol is this axis of its input, or the input itself."""
    sources = dict(zip(axes, inputs, strict=True))
    return value_of(
        formula, lambda x: sources[x] if axes[x] is None else op.Gather(op.Shape(sources[x]), const(axes[x]))
    )


def check(truth: ir.Value | bool, *_: Any, expected: bool = True, rule: str) -> ir.Value:
    ok = cast(truth, BOOL) if isinstance(truth, ir.Value) else const(truth, BOOL)
    return require_zero(op.Cast(op.Reshape(op.Not(ok) if expected else ok, const([])), to=INT64), rule)


def all_passed(*checks: ir.Value) -> ir.Value:
    return op.Identity(functools.reduce(op.Add, checks or [const(0)]))


def after(x: ir.Value, *checks: ir.Value) -> ir.Value:
    """x, which a runtime cannot give before it has run the checks."""
    tensor = x if x.shape else op.Unsqueeze(x, [0])
    result = op.Reshape(tensor, op.Add(op.Shape(tensor), all_passed(*checks)), allowzero=1)
    node_of(result).metadata_props[MARK] = "checks"
    return result if x.shape else op.Squeeze(result, [0])


def choose(test: ir.Value, first: ir.Value, second: ir.Value, *results: Sequence[ir.Value]) -> list[ir.Value]:
    graph, middle = node_of(first).graph, node_of(second)
    assert graph is not None
    later = list(itertools.takewhile(lambda node: node is not node_of(first), reversed(graph)))[::-1]
    stretches, sides = (later[: later.index(middle)], later[later.index(middle) + 1 :]), []
    for name, nodes, outputs in zip(("then", "else"), stretches, results, strict=True):
        # The exporter uses a constant again in later nodes.
        graph.remove(own := [node for node in nodes if node.op_type != "Constant"])
        sides.append(ir.Graph([], outputs, nodes=own, name=f"model_{name}"))
    return with_results(op.If(test, then_branch=sides[0], else_branch=sides[1]), len(results[0]))


def require_valid_types() -> None:
    """Of the nodes just made. Tracing lets through calls that eager would refuse, such as `abs` of a Boolean tensor."""
    recorder: Any = evaluator.default()
    for node in (node for node in recorder.nodes if not node.domain):
        ports = onnx.defs.get_schema(node.op_type, context().opset).inputs
        for port, x in zip(ports, node.inputs, strict=False):
            if x is not None and x.type == ir.TensorType(BOOL) and "tensor(bool)" not in port.types:
                raise TypeError(f"{node.op_type} takes no Boolean tensor")
