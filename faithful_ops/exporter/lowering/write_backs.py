"""Writes through `expand`.

Tracing carries one back to the expanded tensor as `base + (written - base)`. That rounds, turns an infinity into NaN,
and never clears a Boolean. Where nothing was broadcast, the result is simply what was written.
"""

from typing import Any

import torch
from torch.fx import Node

from faithful_ops.decompositions.pieces import same_shape
from faithful_ops.exporter.nodes import graph_modules

aten = torch.ops.aten


def _written(total: Node) -> Node | None:
    base, change = (*total.args, None)[:2]
    if not (isinstance(base, Node) and isinstance(change, Node) and change.target is aten.sub.Tensor):
        return None
    written: Any = change.args[0]
    # The model's own `a + (b - a)` comes from two calls, and keeps its roundings.
    call = total.meta.get("torch_fn")
    is_one_call = call is not None and call == change.meta.get("torch_fn") and change.args[1] is base
    is_expanded = any(user.target is aten.expand.default for user in base.users)
    return written if is_one_call and is_expanded and same_shape(written.meta["val"], base.meta["val"]) else None


def write_back_exactly(program: torch.export.ExportedProgram) -> None:
    for module in graph_modules(program):
        is_edited = False
        for total in module.graph.find_nodes(op="call_function", target=aten.add.Tensor):
            if (written := _written(total)) is not None:
                change: Any = total.args[1]
                total.target, total.args = aten.clone.default, (written,)
                if not change.users:
                    module.graph.erase_node(change)
                is_edited = True
        if is_edited:
            module.recompile()
