"""Leaving torch and the model as they were, however an export ends.

An export changes much of torch's global state, and puts it back at the end of `with` blocks. An interrupt that lands
while such a block is being entered or left, or in the middle of an import, would leave half of a change behind.
"""

import _thread
import contextlib
import copy
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

_UNSAFE = frozenset({"__enter__", "__exit__", "__del__", "_find_and_load"})
_RETRY_SECONDS, _MOST_SECONDS = 0.002, 10.0
_turn = threading.RLock()

Convert = Callable[[torch.Tensor], torch.Tensor]


class _Deferring:
    """A handler of SIGINT that asks to be called again until the interrupted code is at a safe point."""

    def __init__(self, outside: set[FrameType]) -> None:
        self.outside, self.is_over = outside, False
        self.since: float | None = None
        self.retry: threading.Timer | None = None

    def __call__(self, _: int, frame: FrameType | None) -> None:
        self.since = self.since or time.monotonic()
        if self.is_over:
            return
        names = {inner.f_code.co_name for inner, _ in traceback.walk_stack(frame) if inner not in self.outside}
        if _UNSAFE.isdisjoint(names) or time.monotonic() - self.since > _MOST_SECONDS:
            raise KeyboardInterrupt
        self.retry = threading.Timer(_RETRY_SECONDS, _thread.interrupt_main)
        self.retry.start()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Inside, Ctrl-C waits for a safe point. Only the main thread gets signals, and a user's own handler stays."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    handler = _Deferring({frame for frame, _ in traceback.walk_stack(None)})
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        handler.is_over = True
        if handler.retry is not None:
            handler.retry.join()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # torch may have swallowed the interrupt, or taken it for a failure of the model.
        if handler.since is not None:
            raise KeyboardInterrupt


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """torch.export keeps global state, so exports take turns. It also replaces these two methods of every module."""
    with interruptible(), _turn:
        methods = {name: vars(torch.nn.Module)[name] for name in ("__call__", "__getattr__")}
        try:
            yield
        finally:
            for name, method in methods.items():
                setattr(torch.nn.Module, name, method)


@contextlib.contextmanager
def overriding_composites(
    original: Callable[..., Any], ops: dict[Any, Any], *args: Any, **kwargs: Any
) -> Iterator[None]:
    """torch changes hundreds of ops before its `try`. A timeout or any other exception may land there too."""
    before = {op: dict(op.py_kernels) for op in ops}
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(original(ops, *args, **kwargs))
        except BaseException:
            for op, kernels in before.items():
                op.py_kernels.clear()
                op.py_kernels.update(kernels)
            # One whole round also takes out the fake rules and the cached kernels of the broken one.
            with original(ops, *args, **kwargs):
                pass
            raise
        yield


def cloned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def sharing_parameters(tensor: torch.Tensor) -> torch.Tensor:
    """Tracing never writes to a parameter, so those need no copy."""
    return tensor if isinstance(tensor, torch.nn.Parameter) else cloned(tensor)


@contextlib.contextmanager
def standing_in(model: Any, convert: Convert = lambda tensor: tensor) -> Iterator[None]:
    """Inside, the model holds converted tensors. What it assigns to itself or puts in a cache is forgotten after.

    A deep copy would fail on locks and on weight_norm, and leave closures pointing at the original.
    """
    done: dict[int, torch.Tensor] = {}
    saved: dict[int, tuple[Any, Any]] = {}

    def swapped(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in done:
                new = convert(value)
                wrap = isinstance(value, torch.nn.Parameter) and new is not value
                done[id(value)] = torch.nn.Parameter(new, value.requires_grad) if wrap else new
            return done[id(value)]
        is_plain = isinstance(value, dict | list) and type(value).__module__ in ("builtins", "collections")
        if is_plain and id(value) not in saved:
            saved[id(value)] = value, copy.copy(value)
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                value[key] = swapped(value[key])
        return tuple(map(swapped, value)) if type(value) is tuple else value

    try:
        for module in list(model.modules()) if isinstance(model, torch.nn.Module) else ():
            swapped(vars(module))
        with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
            yield
    finally:
        for container, before in saved.values():
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)
        # `swapped` refers to itself, which would keep the copies until a collection.
        done.clear()
        saved.clear()
