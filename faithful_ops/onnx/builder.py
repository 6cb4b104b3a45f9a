"""Where the nodes go that `op` makes.

`op` hands each node to whichever builder is current: torch's recorder in a kernel, a `Builder` in a branch or a Loop,
and an `editing.Inserter` in a pass. So one formula, If or Loop serves all three. onnxscript's `GraphBuilder` cannot
take these calls, and it moves each constant into the main graph, which a kernel does not have.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnxscript import evaluator

from faithful_ops.onnx.graph import INT64, const


class Builder:
    """Collects the nodes of a subgraph. Python ints and lists of them become INT64 constants."""

    version: int | None = None
    """The opset of the nodes that are made by calling it."""

    def __init__(self, name: str, notes: Mapping[str, Any] | None = None) -> None:
        self.name, self.nodes = name, list[ir.Node]()
        self.notes = notes or {}
        """What each new node gets in its `meta`, which is not saved."""

    def as_current(self) -> contextlib.AbstractContextManager[None]:
        return evaluator.default_as(self)  # type: ignore[arg-type]

    def _place(self, node: ir.Node) -> None:
        # Named here because a subgraph must not reuse a name of the graphs around it.
        node.name = f"{self.name}_{len(self.nodes)}"
        for index, output in enumerate(node.outputs):
            output.name = f"{node.name}_{index}" if index else node.name
        self.nodes.append(node)

    def _make(self, op_type: str, args: Sequence[Any], attributes: Mapping[str, Any], **options: Any) -> ir.Node:
        inputs = [x if x is None or isinstance(x, ir.Value) else const(x, INT64, self) for x in args]
        while inputs and inputs[-1] is None:
            inputs.pop()
        node = ir.node(op_type, inputs, attributes, **options)
        if op_type == "Cast":
            node.outputs[0].dtype = ir.DataType(node.attributes["to"].value)
        node.meta.update(self.notes)
        self._place(node)
        return node

    def __call__(self, op_type: str, *inputs: ir.Value | Sequence[int] | int | None, **attributes: Any) -> ir.Value:
        """A node with just these attributes, for an op whose form depends on the file's opset."""
        return self._make(op_type, inputs, attributes, version=self.version).outputs[0]

    def eval(self, schema: onnx.defs.OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What `op` calls. It spells out every default, though a pass may meet an opset that lacks one of them."""
        attributes = {name: x for name, x in kwargs.items() if x is not None and (name != "noop_with_empty_axes" or x)}
        count = attributes.get("num_outputs", len(schema.outputs))
        node = self._make(schema.name, args, attributes, num_outputs=count, version=schema.since_version)
        return node.outputs[0] if count == 1 else node.outputs
