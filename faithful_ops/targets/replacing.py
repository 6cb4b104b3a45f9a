"""Two ways to make a pass out of a formula that stands for one node."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from faithful_ops.onnx.context import branches_are_cheap
from faithful_ops.onnx.editing import Inserter, all_nodes, is_template, static_size, varying_values
from faithful_ops.onnx.graph import FLOAT, typed
from faithful_ops.onnx.patterns import made_by
from faithful_ops.onnx.probe_sharing import new_probe
from faithful_ops.onnx.terms import Term
from faithful_ops.onnx.type_inference import infer_types

FROM_FORMULAS = "faithful_ops.formulas"
"""The key in a node's `meta` for the formulas that made it. The passes run again if the user optimises later."""
_IS_CORRECTED = "faithful_ops.corrected"
_LAYERS = ("Attention", "Conv", "ConvTranspose", "Gemm", "MatMul")
_ITEMS_FOR_A_PROBE, _USUAL_BATCH = 2**15, 2**6
"""One more pass over so many items takes as long as a probe and an If. Dynamic axes count as the second number."""
_Test: TypeAlias = Callable[[ir.Node], bool]
_Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[[ir.Model], None]]


def _nodes(model: ir.Model, ops: str) -> list[ir.Node]:
    op_types = ops.split()
    nodes = [x for x in all_nodes(model) if x.op_type in op_types and x.domain == "" and not is_template(x)]
    if nodes:
        infer_types(model)
    return nodes


def formula(ops: str, *types: ir.DataType, when: _Test = lambda _: True) -> _Decorator:
    """The function gets the inputs and attributes of a node whose first input has one of `types`. It may decline."""

    def run(compute: Callable[..., Term | None], model: ir.Model) -> None:
        for node in _nodes(model, ops):
            inputs, makers = list(node.inputs), node.meta.get(FROM_FORMULAS, ())
            if inputs[0] is None or inputs[0].dtype not in types or compute in makers or not when(node):
                continue
            while inputs[-1] is None:
                inputs.pop()
            add = Inserter(node, {FROM_FORMULAS: {*makers, compute}})
            terms = [Term(x, add) for x in inputs if x is not None and x.dtype is not None]
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            if len(terms) == len(inputs) and (result := compute(*terms, **attributes)) is not None:
                add.forward(result.value)

    return lambda compute: functools.update_wrapper(functools.partial(run, compute), compute)


def _is_worth_a_probe(node: ir.Node, x: ir.Value) -> bool:
    if not branches_are_cheap() or x.shape is None or any(y.uses() or y.is_graph_output() for y in node.outputs[1:]):
        return False
    # Among products a few more passes hardly show, and a branch would hide the node from the fusions that look for it.
    may_be_fused = node.op_type != "InstanceNormalization" or made_by(x, "Reshape") is not None
    if may_be_fused and any(other.op_type in _LAYERS for other in node.graph or ()):
        return False
    least = _ITEMS_FOR_A_PROBE if x.shape.is_static() else _ITEMS_FOR_A_PROBE // _USUAL_BATCH
    return math.prod(n for n in x.shape if isinstance(n, int)) >= least


def _in_both_branches(node: ir.Node, test: ir.Value) -> ir.Node:
    """Put an If in its place, with a copy of it in each branch. Gives the copy that runs if the test is true."""
    copies = [ir.node(node.op_type, node.inputs, node.attributes, version=node.version) for _ in range(2)]
    for copy in copies:
        copy.metadata_props.update(node.metadata_props)
        copy.meta[_IS_CORRECTED] = True
        copy.outputs[0].type, copy.outputs[0].shape = node.outputs[0].type, node.outputs[0].shape
    faulty, sound = (ir.Graph([], copy.outputs, nodes=[copy], name="probed") for copy in copies)
    add = Inserter(node)
    add.forward(typed(add("If", test, then_branch=faulty, else_branch=sound), FLOAT, node.outputs[0].shape))
    return copies[0]


def on_device(
    ops: str,
    dtype: ir.DataType,
    when: _Test = lambda _: True,
    probe: Callable[[str, ir.Value], ir.Value] | None = None,
) -> _Decorator:
    """The function gets a node that depends on the inputs, and its first operand. It gives all the node's results.

    `probe(op_type, x)` asks the runtime whether it has the fault. Where that pays, one that has not runs the bare node.
    """

    def run(compute: Callable[[ir.Node, Term], Sequence[ir.Value]], model: ir.Model) -> None:
        # Before opset 18, a reduction takes its axes in another way.
        nodes = [x for x in _nodes(model, ops) if _IS_CORRECTED not in x.meta and model.opset_imports[""] >= 18]
        # What depends on no input is worked out by the CPU, when the file is loaded.
        varying = varying_values(model.graph) if nodes else set()
        answer = functools.cache(lambda op: probe and new_probe(model, model.graph, functools.partial(probe, op)))
        for node in [node for node in nodes if node.outputs[0] in varying]:
            if (x := node.inputs[0]) is not None and x.dtype == dtype and static_size(x) != 0 and when(node):
                if node.graph is model.graph and _is_worth_a_probe(node, x) and (test := answer(node.op_type)):
                    node = _in_both_branches(node, test)
                add = Inserter(node, {_IS_CORRECTED: True})
                add.replace(*compute(node, Term(x, add)))

    return lambda compute: functools.update_wrapper(functools.partial(run, compute), compute)


def as_it_stands(*inputs: Term, **attributes: Any) -> Term:
    """The node's own op."""
    return inputs[0].apply(inputs[0].add.anchor.op_type, *inputs[1:], **attributes)
