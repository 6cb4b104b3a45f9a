"""Replacing the complex nodes of a decomposed program by real ones.

What stays complex is the borders: inputs, weights, outputs, the transforms and the user's own translations.
There a complex tensor is a pair, to which `view_as_real` and `view_as_complex` do nothing.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_leaves

from faithful_ops.exporter.complex_recorder import NEED_CONTIGUOUS, Recorder, involves_complex, rules
from faithful_ops.exporter.options import Options
from faithful_ops.exporter.translation import Translator, source_line

aten = torch.ops.aten

REFUSAL = "faithful_ops.refusal"
"""The key in a node's meta of the message that says why it cannot be exported."""

# What torch.fft, stft and istft put around a transform. The "fft" family needs these even without "complex".
_AROUND_TRANSFORMS = frozenset(
    """
    constant_pad_nd pad reflection_pad1d replication_pad1d slice slice_scatter copy narrow select cat flip index_select
    _conj _conj_physical conj_physical _neg_view clone resolve_conj _to_copy new_empty zeros new_zeros sym_size
    view _unsafe_view reshape squeeze unsqueeze transpose permute view_as_real view_as_complex mul div
    """.split()  # noqa: SIM905
)
_CHECKS = (aten._assert_tensor_metadata.default, aten._linalg_check_errors.default)
_ON_STORAGE = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


def _is_chosen(op: Any, options: Options) -> bool:
    return "complex" in options or ("fft" in options and op.overloadpacket.__name__ in _AROUND_TRANSFORMS)


def keep_complex_whole(table: dict[Any, Callable[..., Any]], options: Options) -> dict[Any, Callable[..., Any]]:
    """torch's decomposition table, made to leave a complex op alone if there is a rule for it."""

    def unless_complex(decompose: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (
            NotImplemented if involves_complex((args, kwargs)) else decompose(*args, **kwargs)
        )

    ruled = (op for op in rules() if op in table and _is_chosen(op, options) and not op._can_decompose())
    return table | {op: unless_complex(table[op]) for op in ruled}


def _values(arguments: Any) -> list[Any]:
    return [x.meta.get("val") if isinstance(x, Node) else x for x in tree_leaves(arguments)]


def _is_complex(node: Node) -> bool:
    return node.target is aten._neg_view.default or involves_complex(_values((node, node.args, node.kwargs)))


def _part_taken(node: Node) -> tuple[Node, int] | None:
    """z and 0 if the node is `z.real`, z and 1 if it is `z.imag`."""
    pair: Any = node.args[0] if node.target is aten.select.int else None
    if pair is None or pair.target is not aten.view_as_real.default or not isinstance(index := node.args[2], int):
        return None
    return (pair.args[0], index) if node.args[1] in (-1, pair.meta["val"].ndim - 1) else None


def _check_storage(node: Node) -> None:
    """A file has no strides, so an op that reads the storage is right only if that is the tensor itself."""
    (base,) = _values(node.args[0])
    stored = base.untyped_storage().nbytes() // base.element_size()
    if not (base.is_contiguous() and statically_known_true(sym_eq(stored, base.numel()))):
        raise ValueError("self is a view, whose storage the file does not have; clone it to contiguous memory first")


class _Lowering:
    def __init__(self, module: GraphModule, translator: Translator) -> None:
        self.graph, self.translator = module.graph, translator
        self.recorder = Recorder(module.graph, translator)
        self.values: dict[Node, Any] = {}
        self.replaced: list[Node] = []

    def run(self) -> None:
        nodes = list(self.graph.nodes)
        parts = {node: part for node in nodes if (part := _part_taken(node))}
        for node in nodes:
            with self.recorder.before(node):
                if node.target in _CHECKS:
                    self.graph.erase_node(node)
                elif node in parts and parts[node][0] in self.values:
                    self._replace(node, self.recorder.parts(self.values[parts[node][0]])[parts[node][1]])
                elif node.target is operator.getitem and isinstance(self.values.get(node.args[0]), list):
                    self._replace(node, self.values[node.args[0]][node.args[1]])
                elif not (self._is_ours(node) and self._lower(node)):
                    self._keep(node)
        ours = {*self.recorder.added, *self.replaced}
        for node in reversed(self.graph.nodes):
            if node in ours and not node.users:
                self.graph.erase_node(node)

    def _is_ours(self, node: Node) -> bool:
        return (
            isinstance(node.target, torch._ops.OpOverload)
            and (_is_complex(node) or (node.target in rules() and "real" in rules()[node.target].inputs))
            and _is_chosen(node.target, self.translator.options)
            and not self.translator.is_users(node)
        )

    def _keep(self, node: Node) -> None:
        if not isinstance(node.meta.get("val"), list | tuple):
            self.values[node] = self.recorder.adopt(node)
        # A real as_strided keeps its input, whose traced strides its kernel reads.
        if node.target in NEED_CONTIGUOUS and node.target not in _ON_STORAGE:
            source = self.values[node.all_input_nodes[0]]
            if not source.is_complex():
                node.update_arg(0, self.recorder.contiguous(source))

    def _lower(self, node: Node) -> bool:
        op: Any = node.target
        call: Any = torch.fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
        args, kwargs = call
        if op is aten.sym_size.int:
            node.args = self.recorder.real_node(args[0]), args[1] % args[0].ndim
            return False
        try:
            if op in _ON_STORAGE:
                _check_storage(node)
            result = self.recorder.run(op, args, dict(kwargs))
        except ValueError as error:
            where = f" at {line}" if (line := source_line(node)) else ""
            node.meta[REFUSAL] = f"faithful_ops cannot export {op.name()}{where}: {error}"
            return False
        self._replace(node, result)
        return True

    def _replace(self, node: Node, result: Any) -> None:
        """The node stays, under its name, as a copy of the result. It goes at the end if nothing needs it."""
        traced, recorder = node.meta["val"], self.recorder
        self.replaced.append(node)
        if isinstance(result, list | tuple):
            self.values[node] = list(result)
            return
        if result is None:
            assert not node.users, f"{node.name} is not computed"
            return
        if not isinstance(result, Tensor):
            self.values[node] = result
            node.target, node.args, node.kwargs = operator.mul, (recorder.argument(result), 1), {}
            return
        self.values[node] = result = recorder.relabel(result, traced)
        assert result.dtype == traced.dtype, f"{node.target} gave {result.dtype}, not {traced.dtype}"
        source = recorder.contiguous(recorder.pair(result) if result.is_complex() else result)
        node.target = aten.view_as_complex.default if result.is_complex() else aten.alias.default
        node.args, node.kwargs = (source,), {}


def _resolve_lazy_bits(program: torch.export.ExportedProgram) -> None:
    """A pair has no conjugate bit, so a weight that has one is stored with its values worked out."""

    def is_lazy(x: Any) -> bool:
        return isinstance(x, Tensor) and (x.is_conj() or x.is_neg())

    def resolved(x: Any) -> Any:
        plain = x.detach().resolve_conj().resolve_neg()
        return torch.nn.Parameter(plain, x.requires_grad) if isinstance(x, torch.nn.Parameter) else plain

    for store in ("_state_dict", "_constants"):
        setattr(program, store, {name: resolved(x) if is_lazy(x) else x for name, x in getattr(program, store).items()})
    for node in program.graph.find_nodes(op="placeholder"):
        if is_lazy(value := node.meta.get("val")):
            node.meta["val"] = resolved(value)


def _drop_singularity_checks(program: torch.export.ExportedProgram) -> None:
    """A file cannot raise. Newer torch chains these checks by a token, which is the first input and output."""
    graph, signature = program.graph, program.graph_signature
    effects = graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects)
    if not effects or any(node.args[1] not in _CHECKS for node in effects):
        return
    token, output = effects[0].args[0], graph.output_node()
    output.args = (output.args[0][1:],)
    for node in reversed(effects):
        for unused in (*node.users, node):
            graph.erase_node(unused)
    graph.erase_node(token)
    del signature.input_specs[0], signature.output_specs[0]


def lower_complex(program: torch.export.ExportedProgram, translator: Translator) -> None:
    modules = [module for module in program.graph_module.modules() if isinstance(module, GraphModule)]
    nodes = [node for module in modules for node in module.graph.nodes]
    if not {"complex", "fft"} & set(translator.options.families) or not any(map(_is_complex, nodes)):
        return
    _resolve_lazy_bits(program)
    _drop_singularity_checks(program)
    fake_mode: Any = detect_fake_mode(_values(nodes))
    with fake_mode, fake_mode.shape_env.ignore_fresh_unbacked_symbols():
        for module in modules:
            _Lowering(module, translator).run()
            module.recompile()
