"""Two ways to make a pass out of a formula that stands for one node."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter, all_nodes, is_template, static_size, varying_values
from faithful_ops.onnx.terms import Term
from faithful_ops.onnx.type_inference import infer_types

FROM_FORMULAS = "faithful_ops.formulas"
"""The key in a node's `meta` for the formulas that made it. The passes run again if the user optimises later."""
_IS_CORRECTED = "faithful_ops.corrected"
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


def on_device(ops: str, dtype: ir.DataType, when: _Test = lambda _: True) -> _Decorator:
    """The function gets a node that depends on the inputs, and its first operand. It gives all the node's results.

    These get no probe. A branch around them would cost as much, and would hide them from fusions and quantisers.
    """

    def run(compute: Callable[[ir.Node, Term], Sequence[ir.Value]], model: ir.Model) -> None:
        # Before opset 18, a reduction takes its axes in another way.
        nodes = [x for x in _nodes(model, ops) if _IS_CORRECTED not in x.meta and model.opset_imports[""] >= 18]
        # What depends on no input is worked out by the CPU, when the file is loaded.
        varying = varying_values(model.graph) if nodes else set()
        for node in [node for node in nodes if node.outputs[0] in varying]:
            if (x := node.inputs[0]) is not None and x.dtype == dtype and static_size(x) != 0 and when(node):
                add = Inserter(node, {_IS_CORRECTED: True})
                add.replace(*compute(node, Term(x, add)))

    return lambda compute: functools.update_wrapper(functools.partial(run, compute), compute)


def as_it_stands(*inputs: Term, **attributes: Any) -> Term:
    """The node's own op."""
    return inputs[0].apply(inputs[0].add.anchor.op_type, *inputs[1:], **attributes)
