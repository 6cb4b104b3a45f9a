"""Reading the nodes of a traced graph."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from faithful_ops.frontend import private

SIZE_NAMES = "faithful_ops.size_names"
"""The key, in a node's `meta`, of the names that the file gives to sizes of its results, by result and axis."""
RESULTS_READ = "faithful_ops.results_read"
"""The key of the positions of the results that are read along any path, if there are several paths."""


def traced(arguments: Any) -> Any:
    """`arguments`, with each node replaced by its traced value."""
    return torch.fx.node.map_arg(arguments, lambda node: node.meta.get("val"))


def tensors_in(arguments: Any) -> list[torch.Tensor]:
    """The traced tensors of the nodes in `arguments`."""
    values = [leaf.meta.get("val") for leaf in private.tree_leaves(arguments) if isinstance(leaf, Node)]
    return [value for value in private.tree_leaves(values) if isinstance(value, torch.Tensor)]


def has_complex(arguments: Any) -> bool:
    return any(tensor.is_complex() for tensor in tensors_in(arguments))


def source_line(node: Node) -> str | None:
    """The last line outside torch that led to this node, as `path:12`."""
    return last_own_line(node.meta.get("stack_trace"))


def last_own_line(stack_trace: str | None) -> str | None:
    frames = re.findall(r'File "(.+?)", line (\d+)', stack_trace or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])]
    return ":".join((own or frames)[-1]) if frames else None


def graph_modules(program: torch.export.ExportedProgram) -> list[torch.fx.GraphModule]:
    """The program's own graph, and those of its branches and loops."""
    return [module for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]


def with_weights(program: torch.export.ExportedProgram, convert: Callable[[Any], Any]) -> torch.export.ExportedProgram:
    """A shallow copy of the program, with each parameter, buffer and constant converted."""
    stores = {"state_dict": program.state_dict, "constants": program.constants}
    return private.copy_of(program, **{key: {name: convert(x) for name, x in stores[key].items()} for key in stores})


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An ATen call's arguments under the names of its schema, in order, with the defaults filled in."""
    return {
        argument.name: args[i] if i < len(args) else kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(private.schema(op).arguments)
    }


def storages(nodes: Any) -> list[StorageWeakRef]:
    return [StorageWeakRef(x.untyped_storage()) for x in tensors_in(nodes) if x.layout == torch.strided]


def written_by(node: Node) -> list[StorageWeakRef]:
    if not isinstance(node.target, private.OpOverload):
        return []
    pairs = zip(
        private.schema(node.target).arguments,
        named_arguments(node.target, node.args, node.kwargs).values(),
        strict=True,
    )
    return storages([given for argument, given in pairs if argument.alias_info and argument.alias_info.is_write])
