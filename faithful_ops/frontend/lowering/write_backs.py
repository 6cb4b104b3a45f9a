"""Writes through `expand`.

Tracing carries one back to the expanded tensor as `base + (written - base)`, with a sum over the broadcast axes. That
rounds, turns an infinity into NaN, never clears a Boolean, and counts a fill once for each copy of an item.
"""

from typing import Any

import torch
from torch.fx import Node

from faithful_ops.frontend.nodes import graph_modules
from faithful_ops.ops.tensors import is_empty, same_shape

aten = torch.ops.aten


def _exact_call(total: Node) -> tuple[Any, tuple[Any, ...]] | None:
    """The op and arguments that stand for `total`, if it is such a write."""
    base, change = (*total.args, None)[:2]
    steps: list[Any] = [change]
    for target in (aten.view.default, aten.sum.dim_IntList, aten.sum.default):
        if getattr(steps[-1], "target", None) is target:
            steps.append(steps[-1].args[0])
    difference = steps[-1]
    if not (isinstance(base, Node) and getattr(difference, "target", None) is aten.sub.Tensor):
        return None
    # The model's own `a + (b - a)` comes from two calls, and keeps its roundings.
    call = total.meta.get("torch_fn")
    is_one_call = call is not None and call == difference.meta.get("torch_fn") and difference.args[1] is base
    if not is_one_call or not any(user.target is aten.expand.default for user in base.users):
        return None
    written = difference.args[0]
    if same_shape(written.meta["val"], base.meta["val"]):
        return aten.clone.default, (written,)
    if len(steps) == 1 or steps[-2].target is aten.view.default or is_empty(written.meta["val"]):
        return None
    dims = (*steps[-2].args, None)[1] or list(range(written.meta["val"].ndim))
    return torch.ops.faithful_ops.written_back.default, (base, written, dims)


def write_back_exactly(program: torch.export.ExportedProgram) -> None:
    for module in graph_modules(program):
        is_edited = False
        for total in module.graph.find_nodes(op="call_function", target=aten.add.Tensor):
            if call := _exact_call(total):
                change: Any = total.args[1]
                total.target, total.args = call
                while not change.users:
                    change, unused = change.args[0], change
                    module.graph.erase_node(unused)
                is_edited = True
        if is_edited:
            module.recompile()
