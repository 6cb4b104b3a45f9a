"""Finding the embedding bags that stand side by side, so that one kernel takes each group of them."""

import collections
import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from faithful_ops.frontend.nodes import named_arguments, traced
from faithful_ops.frontend.translation import Translator
from faithful_ops.ops.embedding_bag.bags import MAX, MEAN, NO_PADDING, SUM

aten = torch.ops.aten

_SPELLINGS = (aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only)
_MANY = 4
"""With fewer float bags, each has its own kernel, which has more ways to suit its sizes."""
_WIDEST = 2
"""Rows are padded to the widest of their group, which may be so many times as wide."""
_MOST_BYTES = 2**31 - 2**20
"""Packed tables are joined into one, and a GPU counts its items in 32 bits."""


@dataclass(frozen=True)
class _Bag:
    node: Node
    kind: Hashable
    width: int
    arguments: tuple[Any, ...]
    """Its item in each list that the group's op takes."""
    bits: int | None = None


def _float_bag(node: Node, translator: Translator) -> _Bag | None:
    """None for one with a quicker form of its own, and for one that its own kernel must refuse."""
    if getattr(node.target, "overloadpacket", None) not in _SPELLINGS or not translator.kernels_for(node):
        return None
    call = named_arguments(node.target, node.args, node.kwargs)
    operands = tuple(call[name] for name in ("weight", "indices", "offsets", "per_sample_weights"))
    (table, indices, offsets, weights), mode = traced(operands), call["mode"]
    is_usual = table.ndim == 2 and indices.ndim == offsets.ndim == 1 and mode in (SUM, MEAN, MAX)
    is_usual = is_usual and all(isinstance(n, int) and 0 < n < 2**31 for n in table.shape)
    is_usual = is_usual and (weights is None or (weights.dtype == table.dtype and mode == SUM))
    are_equal = getattr(call["offsets"].target, "overloadpacket", None) is aten.arange
    is_one_reduction = are_equal and isinstance(indices.numel(), int)
    if not is_usual or is_one_reduction or any(item.args[1] != 0 and item.users for item in node.users):
        return None
    padding = call.get("padding_idx")
    if padding is not None and padding < 0:
        padding = padding + len(table) if node.target is aten.embedding_bag.padding_idx else None
    options = int(call["include_last_offset"]), mode, NO_PADDING if padding is None else padding
    return _Bag(node, (table.dtype, mode == MAX), table.shape[1], (*operands, *options))


def _packed_bag(node: Node, weights: set[str]) -> _Bag | None:
    if node.target is not torch.ops.faithful_ops.packed_bags.default:
        return None
    call: Any = node.args
    table, bits = call[0][0], call[6]
    if call[7] or table.name not in weights:
        return None
    width = table.meta["val"].shape[1]
    return _Bag(node, (bits, width), width, tuple(items[0] for items in call[:6]), bits)


def _groups(bags: list[_Bag]) -> Iterator[list[_Bag]]:
    """For bags of one kind."""
    group: list[_Bag] = []
    size = 0
    for bag in sorted(bags, key=lambda bag: bag.width):
        own = bag.arguments[0].meta["val"].numel() if bag.bits else 0
        if group and (bag.width > _WIDEST * group[0].width or size + own > _MOST_BYTES):
            yield group
            group, size = [], 0
        group.append(bag)
        size += own
    yield group


def _merge(group: list[_Bag], order: dict[Node, int]) -> None:
    """No bag of the group reads another. The new node stands at the last one, and readers of the others go after it."""
    last = max((bag.node for bag in group), key=order.__getitem__)
    graph, bits = last.graph, group[0].bits
    lists = tuple(map(list, zip(*(bag.arguments for bag in group), strict=True)))
    op, more = (torch.ops.faithful_ops.packed_bags, (bits, True)) if bits else (torch.ops.faithful_ops.bags, ())
    with graph.inserting_after(last):
        merged = graph.call_function(op.default, (*lists, *more))
    merged.meta = {**group[0].node.meta, "val": [bag.node.meta["val"][0] for bag in group]}
    for place, bag in enumerate(group):
        for item in list(bag.node.users):
            if item.args[1] == 0:
                item.args = merged, place
            else:
                graph.erase_node(item)
        graph.erase_node(bag.node)
    waiting, end = {merged}, merged
    for node in list(graph.nodes):
        if node is merged:
            break
        if not waiting.isdisjoint(node.all_input_nodes):
            waiting.add(node)
            end.append(node)
            end = node


def group_bags(program: ExportedProgram, translator: Translator) -> None:
    graph, signature = program.graph, program.graph_signature
    written = set(signature.buffers_to_mutate.values())
    weights = {spec.arg.name for spec in signature.input_specs if spec.target and spec.target not in written}
    found = {node: bag for node in graph.nodes if (bag := _float_bag(node, translator) or _packed_bag(node, weights))}
    if sum(bag.bits is None for bag in found.values()) < _MANY:
        found = {node: bag for node, bag in found.items() if bag.bits}
    if not (found and translator.context.target.branches_on_data):
        return
    depths: dict[Node, int] = {}
    kinds, stretch = collections.defaultdict[Any, list[_Bag]](list), 0
    for node in graph.nodes:
        # A bag after a condition on data may be valid only if that holds, so no group reaches across one.
        stretch += getattr(node.target, "overloadpacket", None) is aten._assert_async
        depths[node] = max((depths[x] for x in node.all_input_nodes), default=0) + (node in found)
        if node in found:
            kinds[stretch, depths[node], found[node].kind].append(found[node])
    for key in sorted(kinds, key=operator.itemgetter(0, 1)):
        for group in _groups(kinds[key]):
            translator.applied += [(x.node, translator.kernels_for(x.node)[0]) for x in group if not x.bits]
            _merge(group, {node: place for place, node in enumerate(graph.nodes)})
    program.graph_module.recompile()
