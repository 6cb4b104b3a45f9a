"""The ops in a traced graph that give no result, and only raise an error."""

import contextlib
import operator
from collections.abc import Iterator

import torch
from torch.fx import Node

from faithful_ops.frontend import private
from faithful_ops.frontend.nodes import graph_modules
from faithful_ops.frontend.translation import Translator

_CHECK_INFO = torch.ops.aten._linalg_check_errors.default
CHECKS = (torch.ops.aten._assert_tensor_metadata.default, _CHECK_INFO)


@contextlib.contextmanager
def keeping_checks() -> Iterator[None]:
    """torch 2.7 takes the check of a matrix's `info` for dead code."""
    with contextlib.ExitStack() as after:
        if _CHECK_INFO not in private.never_dead:
            private.never_dead.add(_CHECK_INFO)
            after.callback(private.never_dead.discard, _CHECK_INFO)
        yield


def _hand_to_kernel(info: Node, translator: Translator) -> None:
    """A runtime skips a node whose result nobody reads, so the kernel that gives `info` ties the check to its own."""
    source = info.args[0] if info.target is operator.getitem else None
    if isinstance(source, Node) and translator.kernels_for(source):
        source.update_kwarg("check_errors", True)


def move_singularity_checks(program: torch.export.ExportedProgram, translator: Translator) -> None:
    """Turn `inv_ex(a)` and a check of its `info`, which is how `inv` is traced, into `inv_ex(a, check_errors=True)`."""
    for module in graph_modules(program):
        for node in module.graph.find_nodes(op="call_function", target=_CHECK_INFO):
            _hand_to_kernel(node.args[0], translator)
            module.graph.erase_node(node)
            module.recompile()
    # Newer torch chains the checks by a token, which is the first input and the first output.
    graph, signature = program.graph, program.graph_signature
    effects = graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects)
    if not effects or any(node.args[1] not in CHECKS for node in effects):
        return
    token, output = effects[0].args[0], graph.output_node()
    output.args = (output.args[0][1:],)
    for node in reversed(effects):
        if node.args[1] is _CHECK_INFO:
            _hand_to_kernel(node.args[2], translator)
        for unused in (*node.users, node):
            graph.erase_node(unused)
    graph.erase_node(token)
    del signature.input_specs[0], signature.output_specs[0]
    program.graph_module.recompile()
