"""Names that are valid in any order of the nodes, and the same in every export."""

import itertools
import re

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from faithful_ops.onnx.editing import all_nodes

_OF_THIS_PROCESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)|(?<=<eval_with_key>)\.\d+")


def name_values(model: ir.Model) -> None:
    """NameFixPass lets a subgraph use a name that the graph around it defines later. Runtimes reject that."""
    NameFixPass()(model)
    nodes = list(all_nodes(model))
    taken = {value.name for node in nodes for value in node.outputs} | set(model.graph.initializers)
    seen = {value.name for node in model.graph for value in node.outputs} | set(model.graph.initializers)
    for node in nodes:
        for value in node.outputs if node.graph is not model.graph else ():
            if value.name and value.name in seen:
                value.name = next(name for i in itertools.count(1) if (name := f"{value.name}_{i}") not in taken)
                taken.add(value.name)
            seen.add(value.name)


def steady_metadata(model: ir.Model) -> None:
    """torch names a function by its address, and a traced branch by how many graphs the process has compiled."""
    for node in all_nodes(model):
        for key, text in node.metadata_props.items():
            node.metadata_props[key] = _OF_THIS_PROCESS.sub("", text)
