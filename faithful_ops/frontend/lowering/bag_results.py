"""True traced shapes for embedding_bag's offset2bag, bag_size and max_indices."""

import contextlib
from collections.abc import Iterator

import torch

from faithful_ops.frontend.nodes import named_arguments
from faithful_ops.frontend.translation import Translator

aten = torch.ops.aten

_SPELLINGS = (
    aten.embedding_bag.default,
    aten.embedding_bag.padding_idx,
    aten._embedding_bag.default,
    aten._embedding_bag_forward_only.default,
)
# A padding_idx that no index equals. It keeps tracing off the CPU fast path, which has no offset2bag.
_NO_SUCH_ROW = 2**31 - 1


def _retarget(node: torch.fx.Node) -> None:
    named = named_arguments(node.target, node.args, node.kwargs)
    padding_idx, arguments = named.pop("padding_idx", None), list(named.values())
    if padding_idx is not None and padding_idx < 0 and node.target is aten.embedding_bag.padding_idx:
        rows = arguments[0].meta["val"].shape[0]
        if not isinstance(rows, int):
            return
        padding_idx += rows
    padding_idx = _NO_SUCH_ROW if padding_idx is None or padding_idx < 0 else padding_idx
    node.target, node.args, node.kwargs = aten._embedding_bag.default, (*arguments, padding_idx), {}


@contextlib.contextmanager
def with_true_shapes(program: torch.export.ExportedProgram, translator: Translator) -> Iterator[None]:
    """While the program is retraced, bags whose other results are used call `_embedding_bag`.

    It is the one spelling whose traced shapes are right. The program is the user's, so it is put back.
    """
    calls = [
        (node, node.target, node.args, node.kwargs)
        for node in program.graph.nodes
        if node.target in _SPELLINGS
        and translator.kernels_for(node)
        and any(item.args[1] != 0 and item.users for item in node.users)
    ]
    try:
        for node, *_ in calls:
            _retarget(node)
        if calls:
            program.graph_module.recompile()
        yield
    finally:
        for node, *call in calls:
            node.target, node.args, node.kwargs = call
        if calls:
            program.graph_module.recompile()
