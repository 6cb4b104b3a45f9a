"""Edits of a traced graph before torch decomposes it. That runs the graph, so a node may call any torch function."""

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from faithful_ops.frontend import private
from faithful_ops.frontend.nodes import graph_modules, storages, tensors_in, traced, written_by
from faithful_ops.frontend.translation import Table
from faithful_ops.onnx.graph import TORCH_HALF_TYPES
from faithful_ops.ops.attention.flex import flex_attention
from faithful_ops.ops.detection.regions import align_scaled_regions
from faithful_ops.ops.detection.suppression import suppress
from faithful_ops.ops.indexing.tracing import mask_may_stretch, select_stretched
from faithful_ops.ops.symbolic import in_example

aten = torch.ops.aten

_PRODUCTS = frozenset(
    """
    einsum tensordot bilinear inner chain_matmul linalg_multi_dot linalg_matmul linalg_matrix_power linalg_vecdot
    """.split()  # noqa: SIM905
)


def _edited(program: ExportedProgram, edit: Callable[[GraphModule], None]) -> ExportedProgram:
    """The user's program stays as it is."""

    def copied(module: GraphModule) -> GraphModule:
        graph = torch.fx.Graph()
        graph.output(graph.graph_copy(module.graph, {})).meta.update(module.graph.output_node().meta)
        result = GraphModule(module, graph)
        result.meta = copy.copy(module.meta)
        for name, child in result.named_children():
            if isinstance(child, GraphModule):
                setattr(result, name, copied(child))
        edit(result)
        result.recompile()
        return result

    return private.copy_of(program, graph_module=copied(program.graph_module))


def _map_at_once(body: Callable[..., Any], rows: Sequence[Tensor], shared: Sequence[Any]) -> list[Tensor]:
    # Where an op has no rule for a batch, vmap would loop over the rows, and so fix their number.
    was_allowed = private.vmap_loops()
    private.let_vmap_loop(False)
    try:
        return [x.contiguous() for x in torch.vmap(lambda *row: body(*row, *shared))(*rows)]
    finally:
        private.let_vmap_loop(was_allowed)


def _map_row_by_row(body: Callable[..., Any], rows: Sequence[Tensor], shared: Sequence[Any]) -> Any:
    def step(nothing: Tensor, *args: Any) -> list[Tensor]:
        return [nothing.clone(), *body(*args)]

    return list(torch.ops.higher_order.scan(step, [rows[0].new_zeros(())], list(rows), tuple(shared))[1:])


def _can_map_at_once(body: GraphModule, rows: Sequence[Tensor], shared: Sequence[Any]) -> bool:
    if any(isinstance(x.target, private.HigherOrderOperator) for x in body.graph.nodes):
        return False
    try:
        with (mode := private.detect_fake_mode(rows)), mode.shape_env.suppress_guards():
            _map_at_once(body, rows, shared)
    except RuntimeError:
        return False
    return True


def _name(node: Node) -> str | None:
    return node.target.name() if isinstance(node.target, private.HigherOrderOperator | private.OpOverload) else None


def _mixes_types(node: Node) -> bool:
    """Only autocast lets these do that. It casts inside them, which a second trace keeps whole."""
    is_product = isinstance(node.target, private.OpOverload) and node.target.overloadpacket.__name__ in _PRODUCTS
    types = {x.dtype for x in tensors_in((node, node.args))} if is_product else set()
    return len(types) > 1 and not types.isdisjoint(TORCH_HALF_TYPES)


def _in_type(dtype: torch.dtype, op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*private.tree_map_only(Tensor, lambda x: x.to(dtype), args), **kwargs)


def _call_instead(node: Node, function: Callable[..., Any], held: Sequence[Any], args: Sequence[Any]) -> None:
    def plain_ops(*rest: Any, **kwargs: Any) -> Any:
        return function(*held, *rest, **kwargs)

    node.target, node.args = plain_ops, tuple(args)


def _forget_bound(node: Node, relation: Callable[..., Any], bound: Any) -> None:
    """Take out a false bound on the count of a node's results, which tracing was told."""
    node.meta.pop("unbacked_bindings", None)  # Or the new count would inherit that range.
    counts = (x for x in node.users if x.target is aten.sym_size.int)
    for test in (x for count in counts for x in count.users if x.target is relation and x.args[1] == bound):
        for assertion in [x for x in test.users if x.target is aten._assert_scalar.default]:
            node.graph.erase_node(assertion)


def _is_expanded(node: Node, users: Table) -> bool:
    if _name(node) == "torchvision::roi_align":
        is_ours = node.meta["val"].dtype == torch.float64
    elif _name(node) == "aten::masked_select":
        is_ours = mask_may_stretch(*traced(node.args))
    else:
        is_ours = _name(node) in ("flex_attention", "map_impl", "torchvision::nms") or _mixes_types(node)
    return is_ours and node.target not in users and getattr(node.target, "overloadpacket", None) not in users


def _expand(users: Table, module: GraphModule) -> None:
    for node in [node for node in module.graph.nodes if _is_expanded(node, users)]:
        if _name(node) == "flex_attention":
            query, key, value, score_mod, block_mask, scale, _, *captures = node.args
            functions = [getattr(module, x.target) for x in (score_mod, block_mask[-1])]
            _call_instead(node, flex_attention, functions, (query, key, value, scale, *captures))
        elif _name(node) == "map_impl":
            body, args = getattr(module, node.args[0].target), node.args[1:]
            _call_instead(
                node, _map_at_once if _can_map_at_once(body, *traced(args)) else _map_row_by_row, [body], args
            )
        elif _name(node) == "torchvision::nms":
            _forget_bound(node, operator.ge, 2)  # torchvision says that at least two boxes are kept.
            _call_instead(node, suppress, (), node.args)
        elif _name(node) == "aten::masked_select":
            _forget_bound(node, operator.le, in_example(traced(node.args[0]).numel()))
            _call_instead(node, select_stretched, (), node.args)
        elif _name(node) == "torchvision::roi_align":
            _call_instead(node, align_scaled_regions, (), node.args)
        else:
            _call_instead(node, _in_type, (node.meta["val"].dtype, node.target), node.args)
    for node in module.graph.find_nodes(op="get_attr"):
        if not node.users:
            module.graph.erase_node(node)


def with_plain_ops(program: ExportedProgram, users: Table) -> ExportedProgram:
    """Without the ops that take a function, with autocast's hidden casts written out, and with torchvision's mended.

    The catalogue cannot name these ops: they have no schema, or their library may be absent.
    """
    is_needed = any(_is_expanded(node, users) for module in graph_modules(program) for node in module.graph.nodes)
    return _edited(program, functools.partial(_expand, users)) if is_needed else program


def _reshape(module: GraphModule) -> None:
    written: set[Any] = set()
    for node in reversed(module.graph.nodes):
        written.update(written_by(node))
        if node.target is aten.view.default and written.isdisjoint(storages(node)):
            node.target = aten.reshape.default


def with_any_strides(program: ExportedProgram) -> ExportedProgram:
    """A view that nothing writes through becomes a reshape.

    An op such as attention can have other strides each time that it is traced, and a `contiguous` that did nothing the
    first time is not in the graph.
    """
    return _edited(program, _reshape)


def _unbind_slices(module: GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        node.meta.pop("unbacked_bindings", None)


def with_new_slice_lengths(program: ExportedProgram) -> ExportedProgram:
    """A slice between numbers from data got a symbol for its length. With later checks known, it may get a formula."""
    return _edited(program, _unbind_slices)
