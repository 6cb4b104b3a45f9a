"""Running the model and its traced graph side by side in PyTorch, at sizes where an assumption is broken."""

import enum
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind, OutputKind

from faithful_ops.frontend import private
from faithful_ops.frontend.isolation import sharing_parameters, standing_in

aten = torch.ops.aten

Sizes = Mapping[tuple[int, int | None], int]
"""New sizes, by the position of a flat argument and its axis. The axis is None for an argument that is a size."""
Shapes = Mapping[torch.fx.Node, list[tuple[int, ...]]]


class Outcome(enum.Enum):
    SAME = enum.auto()
    DIFFERENT = enum.auto()
    GRAPH_FAILS = enum.auto()
    MODEL_FAILS = enum.auto()
    """The graph is not run then: it lacks the model's checks, without which some ops corrupt memory."""


@dataclass(frozen=True)
class _Trial:
    outcome: Outcome
    shapes: Shapes
    uniform: frozenset[int] = frozenset()
    """The flat arguments that are floats, and of which a test came out the same for every item."""
    differences: frozenset[tuple[int, str]] = frozenset()
    """The results that differ, each with "shape" or "values"."""


_FAILED = object()
"""Stands for the result of a node that raised, and of those that read it."""


class _Interpreter(torch.fx.Interpreter):
    """Runs a graph as a file would, to which strides mean nothing, and keeps each result's shape."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        super().__init__(module)
        self.shapes: dict[torch.fx.Node, list[tuple[int, ...]]] = {}
        self.keeps_types = True
        """A file's types are fixed. In eager, an int32 `einsum` gives int64 if it broadcasts an axis that it sums."""
        self.was_refused = False
        """Whether a node got sizes that torch refuses, be they ones that a file takes or not."""
        self.uniform: set[torch.fx.Node] = set()
        """The nodes that a Boolean result was made from, whose items are all true or all false."""

    def _reshaped(self, n: torch.fx.Node) -> Tensor:
        """Optimisers write -1 for a shape's only dynamic size, so a wrong one need not stop a file."""
        x, shape = self.fetch_args_kwargs_from_env(n)[0]
        are_free = [isinstance(size, torch.fx.Node) for size in cast(list[Any], n.args[1])]
        if sum(are_free) == 1 and -1 not in shape and math.prod(shape) != x.numel():
            shape = [-1 if is_free else size for size, is_free in zip(shape, are_free, strict=True)]
            self.was_refused = True
        return x.reshape(shape)

    def _expanded(self, n: torch.fx.Node) -> Tensor:
        """ONNX's Expand broadcasts both ways."""
        x, shape = self.fetch_args_kwargs_from_env(n)[0][:2]
        own = (1,) * (len(shape) - x.ndim) + tuple(x.shape)
        kept = [length if size == 1 else size for size, length in zip(shape, own, strict=True)]
        self.was_refused |= kept != list(shape)
        return x.expand(kept)

    def _normalised(self, n: torch.fx.Node) -> Any:
        """ONNX's LayerNormalization is told only the number of axes."""
        (x, shape, *rest), named = self.fetch_args_kwargs_from_env(n)
        own = list(x.shape[-len(shape) :])
        self.was_refused |= own != list(shape)
        return cast(Callable[..., Any], n.target)(x, own, *rest, **named)

    def _result(self, n: torch.fx.Node) -> Any:
        if n.target in (aten.view.default, aten._unsafe_view.default):
            return self._reshaped(n)
        if n.target in (aten.layer_norm.default, aten.native_layer_norm.default):
            return self._normalised(n)
        return self._expanded(n) if n.target is aten.expand.default else super().run_node(n)

    def run_node(self, n: torch.fx.Node) -> Any:
        """A file may get past a node that torch refuses, so the results that do not need that node still count."""
        if n.op != "output" and any(self.env[x] is _FAILED for x in n.all_input_nodes):
            return _FAILED
        try:
            result = self._result(n)
        except Exception:  # Whatever an op raises at sizes that it does not take.
            self.was_refused = True
            return _FAILED
        self.shapes[n] = [tuple(getattr(x, "shape", ())) for x in private.tree_leaves(result)]
        if isinstance(result, Tensor) and isinstance(traced := n.meta.get("val"), Tensor):
            self.keeps_types &= result.dtype == traced.dtype
            if result.dtype == torch.bool and (result.all() or not result.any()):
                self.uniform.update(n.all_input_nodes)
        return result


def _with_other_values(x: Tensor) -> Tensor:
    """Values that the model is likely to take too: the example's in reverse, or else zeros and ones in turn."""
    items = x.flatten()
    if x.is_floating_point():  # Every second item becomes 0, which is where most tests of a float turn.
        return items.where(torch.arange(x.numel(), device=x.device) % 2 == 0, 0).reshape(x.shape)
    if (items == 0).all() or (items == 1).all():
        return (torch.arange(x.numel(), device=x.device) % 2 == 0).to(x.dtype).reshape(x.shape)
    return items.flip(0).reshape(x.shape)


def _is_discrete(x: Any) -> bool:
    return isinstance(x, Tensor) and not (x.is_floating_point() or x.is_complex())


def _resized(x: Any, position: int, sizes: Sizes, varied: Collection[int]) -> Any:
    if not isinstance(x, Tensor):
        return sizes.get((position, None), x)
    x = _with_other_values(x.detach()) if position in varied else x.detach().clone()
    for axis, length in enumerate(x.shape):
        if (wanted := sizes.get((position, axis), length)) != length:
            x = x.index_select(axis, torch.arange(wanted, device=x.device) % length)
    # On an example of all zeros or all ones, two different programs too easily agree.
    if x.is_floating_point() and x.numel() and (x == x.flatten()[0]).all():
        x = x + torch.rand_like(x) / 4
    return x


def _agree(got: Any, want: Any) -> bool:
    """Up to rounding: the graph's ops are decomposed, and so add in another order."""
    if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
        return not isinstance(want, int | float) or bool(got == want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if not want.numel() or not (want.is_floating_point() or want.is_complex()):
        return torch.equal(got, want)
    share = max(torch.finfo(want.dtype).eps, torch.finfo(torch.float32).eps) ** 0.5
    return torch.allclose(got, want, share, share * want.abs().nan_to_num(0, 0, 0).max().item(), equal_nan=True)


def _differences(got: list[Any], want: list[Any]) -> Iterator[tuple[int, str]]:
    for number, (a, b) in enumerate(itertools.zip_longest(got, want)):
        if a is _FAILED:
            continue
        if getattr(a, "shape", None) != getattr(b, "shape", None):
            yield number, "shape"
        elif not _agree(a, b):
            yield number, "values"


class Trials:
    def __init__(self, model: Any, program: torch.export.ExportedProgram) -> None:
        """`model` is None if there is only the program."""
        self._model, self._program = model, program
        self._trials: dict[frozenset[Any], _Trial] = {}

    def _attempt(self, run: Callable[[Any], list[Any]], sizes: Sizes, varied: Collection[int]) -> list[Any] | None:
        """Both sides draw the same random numbers, and the user's generator does not move."""
        leaves, example = itertools.count(), self._program.example_inputs
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        with torch.no_grad(), torch.random.fork_rng(devices), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                return run(private.tree_map(lambda x: _resized(x, next(leaves), sizes, varied), example))
            except Exception:  # Whatever the user's code raises at a size that it does not take.
                return None

    def _run_model(self, inputs: Any) -> list[Any]:
        with standing_in(self._model, sharing_parameters):
            return private.tree_leaves(self._model(*inputs[0], **inputs[1]))

    def _run_graph(self, interpreter: _Interpreter, inputs: Any) -> list[Any]:
        program, signature = self._program, self._program.graph_signature
        given, stored = iter(private.tree_leaves(inputs)), {**program.state_dict, **program.constants}
        flat = [next(given) if x.kind == InputKind.USER_INPUT else stored[x.target] for x in signature.input_specs]
        results = zip(signature.output_specs, interpreter.run(*flat, enable_io_processing=False), strict=True)
        return [result for spec, result in results if spec.kind == OutputKind.USER_OUTPUT]

    def _compare(self, sizes: Sizes, varied: Collection[int] = ()) -> _Trial:
        """The flat arguments at `varied` get other values than the example's."""
        if self._model is None or (want := self._attempt(self._run_model, sizes, varied)) is None:
            return _Trial(Outcome.MODEL_FAILS, {})
        interpreter = _Interpreter(self._program.graph_module)
        if (got := self._attempt(functools.partial(self._run_graph, interpreter), sizes, varied)) is None:
            return _Trial(Outcome.GRAPH_FAILS, interpreter.shapes)
        differences = frozenset(_differences(got, want))
        is_same = len(got) == len(want) and not differences and interpreter.keeps_types
        at_best = Outcome.GRAPH_FAILS if interpreter.was_refused else Outcome.SAME
        outcome = at_best if is_same else Outcome.DIFFERENT
        return _Trial(outcome, interpreter.shapes, self._floats_among(interpreter.uniform), differences)

    def _floats_among(self, nodes: Collection[torch.fx.Node]) -> frozenset[int]:
        program = self._program
        inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
        given = (node for node, spec in inputs if spec.kind == InputKind.USER_INPUT)
        pairs = enumerate(zip(given, private.tree_leaves(program.example_inputs), strict=False))
        return frozenset(k for k, (node, x) in pairs if node in nodes and torch.is_tensor(x) and x.is_floating_point())

    def _rests_on_few_integers(self, sizes: Sizes) -> bool:
        """A count, an index or a flag is often 0 or 1, on which different programs agree, and a cut leaves few."""
        inputs = private.tree_leaves(self._program.example_inputs)
        return any(
            axis is not None and _is_discrete(inputs[position]) and 0 < length < inputs[position].shape[axis]
            for (position, axis), length in sizes.items()
        )

    def _try(self, sizes: Sizes) -> _Trial:
        trial = self._compare(sizes)
        varied = set(trial.uniform)
        if self._rests_on_few_integers(sizes):
            varied.update(k for k, x in enumerate(private.tree_leaves(self._program.example_inputs)) if _is_discrete(x))
        if trial.outcome is Outcome.SAME and varied:
            second = self._compare(sizes, varied)
            if second.outcome is Outcome.DIFFERENT and self._compare({}, varied).outcome is Outcome.SAME:
                return second
        return trial

    def _trial(self, sizes: Sizes) -> _Trial:
        if (key := frozenset(sizes.items())) not in self._trials:
            self._trials[key] = self._try(sizes)
        return self._trials[key]

    def outcome(self, sizes: Sizes) -> Outcome:
        return self._trial(sizes).outcome

    def shapes(self, sizes: Sizes) -> Shapes:
        """The shapes of each node's results, as far as the graph gets."""
        return self._trial(sizes).shapes

    def differs(self, sizes: Sizes, usual: Sizes | None = None) -> bool:
        """A result that also differs at the `usual` sizes, or the example's, shows nothing. One with dropout may."""
        if (trial := self._trial(sizes)).outcome is not Outcome.DIFFERENT:
            return False
        plain = self._trial(usual or {})
        if plain.outcome is Outcome.DIFFERENT:
            return not trial.differences <= plain.differences
        return plain.outcome is Outcome.SAME

    def forget(self, all_sizes: Iterable[Sizes]) -> None:
        """To be called when the graph has been edited in a way that matters at these sizes."""
        for sizes in all_sizes:
            self._trials.pop(frozenset(sizes.items()), None)
