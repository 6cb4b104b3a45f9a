"""Running decompositions on fake tensors, and writing the ops that they call into an FX graph."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from faithful_ops.frontend import private
from faithful_ops.frontend.lowering.choosing import decomposition_for, involves_complex
from faithful_ops.frontend.lowering.sizes import SYMBOLIC, Sizes
from faithful_ops.frontend.nodes import named_arguments
from faithful_ops.frontend.translation import Translator
from faithful_ops.onnx.context import RefusedError, using
from faithful_ops.onnx.graph import TORCH_HALF_TYPES
from faithful_ops.registry import Entry, catalogue, overload_of

aten, prims = torch.ops.aten, torch.ops.prims

NEED_CONTIGUOUS = (aten.view.default, aten._unsafe_view.default, aten.as_strided.default, aten.view_as_complex.default)
"""Type promotion runs the graph again on fake tensors, and there these ops check their input's strides."""

ORIGIN = "faithful_ops.origin"
"""The key, in a new node's metadata, of the op that the model called."""

_ORIGIN = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "from_node", "custom")


@functools.cache
def _transforms() -> set[Any]:
    """The ops whose translations, ours and torch's, work on pairs."""
    return {overload_of(kernel.op) for kernel in catalogue() if kernel.family == "fft"}


@dataclass
class _Forms:
    """The forms that a complex tensor has in the graph so far. The others are made when they are asked for."""

    node: Node | None = None
    pair: Tensor | None = None
    parts: tuple[Tensor, Tensor] | None = None
    apart: bool = False
    """It was made from its parts, so staying with them saves interleaving."""


def _dispatching_to(run: Callable[[Any, Any, Any], Any]) -> Any:
    """A context in which each torch op goes to `run(op, args, kwargs)`."""

    class Mode(private.TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return run(func, args, kwargs or {})

    return Mode()


class Recorder:
    """Decompositions get stand-ins for the tensors: fake, contiguous, and with no lazy conjugate or negative bit."""

    def __init__(self, graph: torch.fx.Graph, translator: Translator) -> None:
        self.graph, self.translator = graph, translator
        self.added: list[Node] = []
        self.sizes = Sizes(self._call)
        self._recording = _dispatching_to(self.run)
        self._paused = False
        self._origin: dict[str, Any] = {}
        self._known: dict[int, tuple[Tensor, Any]] = {}

    @contextlib.contextmanager
    def before(self, node: Node) -> Iterator[None]:
        """New nodes go before `node`, and share its source line and module."""
        self._origin = {key: node.meta[key] for key in _ORIGIN if key in node.meta}
        self._origin[ORIGIN] = str(node.target)
        # Below autograd, composite ops such as matmul arrive whole.
        with self.graph.inserting_before(node), private.below_autograd():
            yield

    def _call(self, target: Any, args: Any, value: Any, kwargs: Any = None) -> Node:
        node = self.graph.call_function(target, tuple(args), kwargs)
        node.meta.update(self._origin, val=value)
        self.added.append(node)
        return node

    def _stand_in(self, like: Tensor, form: Node | _Forms) -> Tensor:
        tensor = torch.empty(like.shape, dtype=like.dtype, device=like.device)
        self._known[id(tensor)] = tensor, form
        return tensor

    def _form(self, tensor: Tensor) -> Any:
        if id(tensor) not in self._known:
            raise RefusedError("its decomposition holds a constant tensor", "write it with simpler ops")
        return self._known[id(tensor)][1]

    def adopt(self, node: Node) -> Any:
        """Stand-ins for the results of a node that is in the graph."""
        value = node.meta.get("val")
        if isinstance(value, list | tuple):
            return [self.adopt(self._call(operator.getitem, (node, i), item)) for i, item in enumerate(value)]
        if isinstance(value, Tensor):
            value = self._stand_in(value, _Forms(node) if value.is_complex() else node)
        self.sizes.learn(value, lambda: self.real_node(value) if isinstance(value, Tensor) else node)
        return value

    def relabel(self, tensor: Tensor, like: Tensor) -> Tensor:
        """The same value under the sizes of `like`: each run of a data-dependent op names its sizes anew."""
        if statically_known_true(sym_eq(tensor.shape, like.shape)):
            return tensor
        if like.is_complex():
            pair = self.pair(tensor)
            result = self._stand_in(
                like, _Forms(pair=self.relabel(pair, like.new_empty((*like.shape, 2), dtype=pair.dtype)))
            )
        else:
            result = self._stand_in(like, self._form(tensor))
        self.sizes.learn(result, lambda: self.real_node(result))
        return result

    def real_node(self, tensor: Tensor) -> Node:
        """A real node whose leading sizes are the tensor's."""
        if tensor.is_complex():
            forms = self._form(tensor)
            tensor = forms.parts[0] if forms.apart else self.pair(tensor)
        return self._form(tensor)

    def argument(self, x: Any) -> Any:
        """What a node takes in place of the stand-in or number `x`."""
        if isinstance(x, SYMBOLIC):
            return self.sizes.argument(x.node.expr)
        if not isinstance(x, Tensor):
            return x
        if not x.is_complex():
            return self._form(x)
        forms = self._form(x)
        if forms.node is None:
            forms.node = self._call(aten.view_as_complex.default, (self.contiguous(self.pair(x)),), x)
        return forms.node

    def contiguous(self, x: Tensor) -> Node:
        return self._call(aten.clone.default, (self._form(x),), x, {"memory_format": torch.contiguous_format})

    def _emit(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        with private.enable_python_dispatcher():
            value = op(*args, **kwargs)
        node_args, node_kwargs = private.tree_map(self.argument, (list(args), kwargs))
        if op in NEED_CONTIGUOUS:
            node_args[0] = self.contiguous(args[0])
        return self.adopt(self._call(op, node_args, value, node_kwargs))

    def pair(self, z: Tensor) -> Tensor:
        forms = self._form(z)
        if forms.pair is None and forms.apart:
            forms.pair = self._emit(
                aten.cat.default, [self._emit(aten.unsqueeze.default, x, -1) for x in forms.parts], -1
            )
        elif forms.pair is None:
            forms.pair = self._emit(aten.view_as_real.default, z)
        return forms.pair

    def parts(self, z: Tensor) -> tuple[Tensor, Tensor]:
        forms = self._form(z)
        if forms.parts is None:
            # This becomes Split, which on a last axis of 2 is ten times faster than Slice or Gather.
            halves = self._emit(aten.chunk.default, self.pair(z), 2, -1)
            forms.parts = tuple(self._emit(aten.squeeze.dim, half, -1) for half in halves)
        return forms.parts

    def _from_parts(self, re: Tensor, im: Tensor) -> Tensor:
        with private.enable_python_dispatcher():
            shape = torch.broadcast_shapes(re.shape, im.shape)
        re, im = (
            x if statically_known_true(sym_eq(x.shape, shape)) else self._emit(aten.expand.default, x, shape)
            for x in (re, im)
        )
        return self._stand_in(re.new_empty(shape, dtype=re.dtype.to_complex()), _Forms(parts=(re, im), apart=True))

    def _from_pair(self, pair: Tensor) -> Tensor:
        return self._stand_in(pair.new_empty(pair.shape[:-1], dtype=pair.dtype.to_complex()), _Forms(pair=pair))

    def _primitive(self, op: Any) -> Any:
        return {
            aten.real.default: lambda z: self.parts(z)[0],
            aten.imag.default: lambda z: self.parts(z)[1],
            prims.real.default: lambda z: self.parts(z)[0],
            prims.imag.default: lambda z: self.parts(z)[1],
            aten.complex.default: self._from_parts,
            aten.view_as_real.default: self.pair,
            aten.view_as_real_copy.default: self.pair,
            aten.view_as_complex.default: self._from_pair,
            aten.view_as_complex_copy.default: self._from_pair,
        }.get(op)

    def _traced_results(self, op: Any, args: Any, kwargs: Any) -> list[Tensor]:
        """What `op` would give. A decomposition may ask while it is being recorded, and this call must not be."""
        paused, self._paused = self._paused, True
        try:
            with private.enable_python_dispatcher():
                return list(private.tree_leaves(op(*args, **kwargs)))
        finally:
            self._paused = paused

    def _call_function(self, entry: Entry, op: Any, args: Any, kwargs: Any) -> Any:
        tensors = (x for x in private.tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        facts = dataclasses.replace(
            self.translator.context,
            op=op,
            traced=named_arguments(op, args, kwargs),
            traced_results=functools.cache(lambda: self._traced_results(op, args, kwargs)),
            apart=any(self._form(z).apart for z in tensors if z.is_complex()),
        )
        with self._recording, using(facts):
            return entry.function(*args, **kwargs)

    def apply(self, entry: Entry, op: Any, args: Any, kwargs: Any) -> Any:
        """Record a decomposition. Unless its entry says otherwise, half tensors are widened for it."""
        self.translator.applied.append((None, entry))
        halves = [
            x for x in private.tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.dtype in TORCH_HALF_TYPES
        ]
        if not halves or entry.keeps_half(args, kwargs):
            return self._call_function(entry, op, args, kwargs)
        types = iter([result.dtype for result in self._traced_results(op, args, kwargs)])
        with self._recording:
            wide = private.tree_map_only(
                Tensor, lambda x: x.float() if x.dtype in TORCH_HALF_TYPES else x, (args, kwargs)
            )
        results = self._call_function(entry, op, *wide)
        with self._recording:
            return private.tree_map(lambda x: x.to(next(types)), results)

    def _decompose(self, op: Any, args: Any, kwargs: Any) -> Any:
        with self._recording, private.enable_python_dispatcher():
            result = op.decompose(*args, **kwargs)
            if result is NotImplemented and op in private.torch_decompositions:
                result = private.torch_decompositions[op](*args, **kwargs)
        return result

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Record `op` in real ops that have a translation, or refuse it."""
        if self._paused or op.namespace == "prim" or op.name().startswith(("aten::sym_", "aten::is_")):
            return op(*args, **kwargs)
        if private.schema(op).is_mutable:
            raise RefusedError(f"it comes down to {op.name()}, which writes in place", "write it with simpler ops")
        on_complex = involves_complex((args, kwargs))
        if (primitive := self._primitive(op)) and (on_complex or "complex" in op.name()):
            return primitive(*args, **kwargs)
        if entry := decomposition_for(self.translator, op, args, kwargs, nested=True):
            return self.apply(entry, op, args, kwargs)
        if op is prims.view_of.default:
            return args[0]
        # The stock Reshape reads a size of 0 as "keep this axis".
        op = aten.view.default if op is aten.reshape.default else op
        entries = self.translator.registry.get_decomps(op)
        takes_complex = involves_complex([x for x in private.tree_leaves((args, kwargs)) if isinstance(x, Tensor)])
        translated = any(entry.is_complex == takes_complex for entry in entries)
        if translated and (not on_complex or op in _transforms() or op.namespace not in ("aten", "prims")):
            return self._emit(op, *args, **kwargs)
        if (result := self._decompose(op, args, kwargs)) is not NotImplemented:
            return result
        if translated and takes_complex:
            return self._emit(op, *args, **kwargs)
        kind = "complex" if on_complex else "real"
        raise RefusedError(
            f"there is no translation of {op.name()} for {kind} tensors",
            "write it with other ops, or run it outside the exported model",
        )
