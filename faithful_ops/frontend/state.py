"""The buffers that carry something from one call of a model to the next."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from faithful_ops.frontend import private
from faithful_ops.frontend.lowering.assertions import ASSERTIONS
from faithful_ops.frontend.nodes import graph_modules, traced
from faithful_ops.onnx.context import RefusedError

aten = torch.ops.aten

_TAKE_ONLY_A_SHAPE = frozenset(
    """
    copy fill zero sym_size zeros_like ones_like full_like empty_like rand_like randn_like new_zeros new_ones new_full
    """.split()  # noqa: SIM905
)


def _is_made_from(new: torch.Tensor, old: torch.Tensor, is_training: bool) -> bool:
    """In the graph that is being traced. A table that is only made anew or converted is no state."""
    graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
    # Each copy is the graph's last node, which leads to the tensor's own.
    (_, first), (_, last) = ((x.clone(), next(iter(reversed(graph.nodes)))) for x in (old, new))
    source, made = first.all_input_nodes[0], last.all_input_nodes[0]
    # A batch norm's writes in training are not counted.
    is_converted = _name(made) == "to" and made.args[0] is source and not (private.writes_to(new) or is_training)
    return source in _ancestors([last]) and not is_converted


@contextlib.contextmanager
def assignments_as_writes(model: torch.nn.Module) -> Iterator[None]:
    """torch.export drops `self.h = h` in a submodule, and cannot trace it if h is an input or another buffer.

    Inside, `forward` ends with a copy into each buffer that it has replaced by one of the same shape and type.
    """
    before: dict[tuple[torch.nn.Module, str], torch.Tensor] = {}

    def note(*_: Any) -> None:
        before.update({(part, name): x for part in model.modules() for name, x in part.named_buffers("", False, False)})

    def write(_: Any, __: Any, result: Any) -> Any:
        assigned = {}
        for (part, name), old in before.items():
            if isinstance(new := getattr(part, name, None), torch.Tensor) and new is not old:
                if (new.dtype, str(new.shape)) == (old.dtype, str(old.shape)):
                    assigned[part, name] = new.clone()
                elif _is_made_from(new, old, part.training):
                    cause = "it carries state from call to call, but its shape or type changes"
                    way_out = 'give it one shape, pass it in and out of `forward`, or freeze it with `skip=["state"]`'
                    raise RefusedError(cause, way_out).at(f"the buffer {name}", None)
        # A result may be a buffer's old value, or a view of it.
        result = private.tree_map_only(torch.Tensor, torch.clone, result) if assigned else result
        for (part, name), new in assigned.items():
            # torch itself writes the copy for the root's buffers.
            if part is model:
                setattr(part, name, new)
            else:
                before[part, name].copy_(new.detach())
        return result

    with model.register_forward_pre_hook(note, prepend=True), model.register_forward_hook(write):
        yield


def _name(node: Node) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", None), "__name__", ""))


def _values_read(node: Node) -> list[Node]:
    source: Any = node.args[0] if node.target is operator.getitem else node
    # In training, only a batch norm's last two results depend on the running statistics.
    if _name(source) == "_native_batch_norm_legit_functional" and source.args[5] and node.args[1] in (0, 1, 2):
        return [x for x in source.args[:3] if isinstance(x, Node)]
    if _name(node) in _TAKE_ONLY_A_SHAPE:
        return [x for x in node.args[1:] if isinstance(x, Node)]
    return node.all_input_nodes


def _ancestors(nodes: Iterable[object]) -> set[Node]:
    seen, waiting = set[Node](), [node for node in nodes if isinstance(node, Node)]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += _values_read(node)
    return seen


def _buffers_read(program: ExportedProgram, nodes: Iterable[object]) -> set[str]:
    buffers = program.graph_signature.inputs_to_buffers
    return {buffers[node.name] for node in _ancestors(nodes) if node.name in buffers}


def _converts(self: Any, source: Any) -> bool:
    return isinstance(source, torch.Tensor) and (source.dtype, str(source.shape)) != (self.dtype, str(self.shape))


def explicit_conversions(program: ExportedProgram) -> dict[Any, Callable[..., Any]]:
    """A row for torch's table of decompositions. After `buffer.copy_(x)` it puts x itself in the buffer's place."""

    def copy(self: torch.Tensor, source: Any, *_: Any, **__: Any) -> Any:
        return aten.copy(self, source.to(self.dtype).expand(self.shape)) if _converts(self, source) else NotImplemented

    copies = (x for module in graph_modules(program) for x in module.graph.nodes if x.target is aten.copy_.default)
    is_needed = program.graph_signature.buffers and any(_converts(*traced(node.args[:2])) for node in copies)
    return {aten.copy.default: copy} if is_needed else {}


def state_of(programs: Sequence[ExportedProgram]) -> list[str]:
    """The buffers that some path writes, and whose old values can reach a result, at once or in a later call."""
    written = {name for program in programs for name in program.graph_signature.buffers_to_mutate.values()}
    state, count = set[str](), -1
    while written and len(state) > count:
        count = len(state)
        for program in programs:
            outputs = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
            results = [x for spec, x in outputs if spec.kind == OutputKind.USER_OUTPUT or spec.target in state]
            checks = [node for node in program.graph.nodes if node.target in ASSERTIONS]
            state |= written & _buffers_read(program, results + checks)
    return [name for name in dict.fromkeys(x for y in programs for x in y.graph_signature.buffers) if name in state]
