"""The stand-in for `range`, and the mode that takes the loop's calls and hands its results to the code after it."""

import contextvars
import linecache
import re
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from faithful_ops.frontend import private
from faithful_ops.frontend.gradients import outside_the_export
from faithful_ops.frontend.loops.passes import Pass, Turn, collected, first_values, need
from faithful_ops.frontend.loops.scanning import arguments, has_turn, scan
from faithful_ops.frontend.paths.log import Call, is_query
from faithful_ops.onnx.context import holding

_FOR = re.compile(r"\s*for \w+ in range\((0, *)?[^,]+\):\s*(#.*)?$")
_current: contextvars.ContextVar["Rolling | None"] = contextvars.ContextVar("rolling", default=None)


def is_at_a_loop(frame: FrameType) -> bool:
    return bool(_FOR.match(linecache.getline(frame.f_code.co_filename, frame.f_lineno)))


def rolled(count: torch.SymInt, frame: FrameType) -> Iterator[Turn] | None:
    """What the frame's `for` iterates over in place of `range(count)`. None leaves the loop to be unrolled."""
    mode = _current.get()
    is_free = mode is not None and mode.running is None and not count.node.expr.is_number
    return (
        mode.turns(count, frame) if mode and is_free and count.node.hint is not None and is_at_a_loop(frame) else None
    )


class Rolling(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.running: Pass | None = None
        self.has_begun = False
        self._passes: list[Pass] = []
        self._last_values: dict[int, Tensor] = {}
        self._stacks: dict[tuple[int, ...], Tensor] = {}

    def turns(self, count: torch.SymInt, frame: FrameType) -> Iterator[Turn]:
        self.has_begun, first, second, settings = True, Pass(), Pass(), Call.of(None).settings
        self._passes += first, second
        for self.running in (first, second):
            yield Turn()
            self.running.end(frame)
        self.running = None
        need(all(call.settings == settings for call in second.calls))
        starts, kept = first_values(first, second), collected(first, second, frame)
        results = iter(scan(first, second, starts, kept, count))
        self._last_values |= {id(second.tensors[slot]): next(results) for slot in starts}
        self._stacks |= {(id(first.tensors[slot]), id(second.tensors[slot])): next(results) for slot in kept}

    def _real(self, x: Any) -> Any:
        """A tensor of a pass that is over is in no graph."""
        over = self._passes[: -2 if self.running else None]
        need(id(x) in self._last_values or not any(done.slot_of(x) for done in over))
        return self._last_values.get(id(x), x)

    def _joined(self, func: Any, tensors: Any, dim: int = 0) -> Tensor:
        rows = self._stacks[tuple(map(id, tensors))]
        if func is torch.stack:
            return rows.movedim(0, dim).clone(memory_format=torch.contiguous_format)
        dim = range(rows.ndim - 1)[dim]
        return rows.movedim(0, dim).clone(memory_format=torch.contiguous_format).flatten(dim, dim + 1)

    def _outside(self, call: Call, running: Pass) -> Any:
        args, kwargs = arguments(call, [0 if isinstance(x, Turn) else x for x in call.leaves])
        if call.func is Tensor.__setitem__ and has_turn(call):
            running.add(call, None)
            return None
        tensors = [x for x in call.leaves if isinstance(x, Tensor)]
        before = list(map(private.writes_to, tensors))
        with private.no_function_modes(), outside_the_export():
            result = call.func(*args, **kwargs)
        # A write is followed only in a tensor of this pass that is no view.
        changed = (x for x, count in zip(tensors, before, strict=True) if private.writes_to(x) != count)
        need(all(running.slot_of(x) and not private.is_view(x) for x in changed))
        running.add(call, result)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.has_begun or torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if is_query(func):
            return func(*(self._last_values.get(id(x), x) for x in args), **kwargs)
        if func in (torch.stack, torch.cat) and args and not self.running and tuple(map(id, args[0])) in self._stacks:
            return self._joined(func, *args, **kwargs)
        call = Call.of(func, args, kwargs)
        if any(self._real(x) is not x for x in call.leaves):
            call.leaves = list(map(self._real, call.leaves))
            args, kwargs = arguments(call, call.leaves)
        return func(*args, **kwargs) if self.running is None else self._outside(call, self.running)

    def run(self, forward: Any, args: Any, kwargs: Any) -> Any:
        self.running = None
        with self, holding(_current, self):
            result = forward(*args, **kwargs)
        need(self.running is None)  # After a `break` or a `return`.
        return private.tree_map_only(Tensor, self._real, result) if self.has_begun else result
