"""Code that takes a long way round when it is exported, for the sake of an op that the stock exporter lacks.

A function may ask `torch.compiler.is_exporting()`, and then unroll a loop in place of one `solve_triangular`. Once it
has made very many calls, it is told no instead, and so runs as it does in eager.
"""

import collections
import sys
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from faithful_ops.frontend.guards.assumptions import is_model

_MOST_CALLS = 150


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_model(frame))


class Detours:
    def __init__(self) -> None:
        self.avoided: set[CodeType] = set()
        self.askers: dict[int, dict[str, Any]] = {}
        """The globals of the modules that have asked."""
        self._calls = collections.Counter[FrameType]()
        """How many calls of torch each running function has made itself, since it asked."""

    def answer(self, original: Callable[[], bool]) -> bool:
        # Libraries ask through a helper of their own, which takes no arguments.
        asker = next((frame for frame in _callers() if frame.f_code.co_argcount), None)
        if asker is None or not is_model(frame := sys._getframe(2)):
            return original()
        self.askers[id(frame.f_globals)] = frame.f_globals
        self._calls[asker] += 0
        return asker.f_code not in self.avoided and original()

    def finds_one(self) -> bool:
        """Count the present call. True if it shows a detour, which the next trace will avoid."""
        caller = next(_callers(), None) if self._calls else None
        if caller is None or caller not in self._calls or caller.f_code in self.avoided:
            return False
        self._calls[caller] += 1
        if is_long := self._calls[caller] > _MOST_CALLS:
            self.avoided.add(caller.f_code)
        return is_long

    def forget_frames(self) -> None:
        self._calls.clear()
