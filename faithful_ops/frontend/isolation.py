"""Leaving torch and the model as they were, however an export ends.

An export changes much of torch's global state, and puts it back at the end of `with` blocks. An interrupt that lands
while such a block is being entered or left, or in the middle of an import, would leave half of a change behind.
"""

import _thread
import contextlib
import signal
import threading
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from faithful_ops.frontend.patching import Patch

_UNSAFE = frozenset({"__enter__", "__exit__", "__del__", "_find_and_load"})
_RETRY_SECONDS, _MOST_SECONDS = 0.002, 10.0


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


def _export(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Tracing replaces these two methods of every module."""
    methods = {name: vars(torch.nn.Module)[name] for name in ("__call__", "__getattr__")}
    with interruptible():
        try:
            return original(*args, **kwargs)
        finally:
            for name, method in methods.items():
                setattr(torch.nn.Module, name, method)


@contextlib.contextmanager
def _override_composites(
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


def _capture(original: Callable[..., Any], strategy: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A model that fills a cache on its first call would be left with the trace's tensors, which have no values."""
    attributes = [vars(module) for module in model.modules()] if isinstance(model, torch.nn.Module) else []
    inner = (value for held in attributes for value in held.values() if type(value) in (dict, OrderedDict, list))
    saved = [(container, container.copy()) for container in (*attributes, *inner)]
    try:
        return original(strategy, model, *args, **kwargs)
    finally:
        for container, before in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)


PATCHES = (
    Patch("export_compat", _export),
    Patch("run_capture_strategy", _capture, ("model",)),
    Patch("override_composites", _override_composites),
)
