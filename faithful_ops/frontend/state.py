"""Which options are in force. The patches on torch stand for as long as any are."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Iterator, Sequence

import torch

from faithful_ops.frontend import isolation, private
from faithful_ops.frontend.options import Options
from faithful_ops.frontend.patching import Patch, patched
from faithful_ops.onnx.context import holding
from faithful_ops.registry import OWN_OPS, catalogue, overload_of

_lock = threading.RLock()
# torch.export keeps global state, so exports take turns.
_export_lock = threading.RLock()
_registered: Options | None = None
_this_call: contextvars.ContextVar[Options | None] = contextvars.ContextVar("faithful_ops", default=None)
_calls = 0
_installed: contextlib.ExitStack | None = None


def active() -> Options | None:
    return _this_call.get() or _registered


@functools.cache
def _define_own_ops() -> torch.library.Library:
    """The cache keeps the library alive, and with it the ops: a traced program may outlive the registration."""
    library = torch.library.Library("faithful_ops", "FRAGMENT")
    for own in OWN_OPS:
        name = library.define(own.schema)
        library.impl(name, own.eager, "CompositeExplicitAutograd")
        torch.library.register_fake(f"faithful_ops::{name}", own.traced, lib=library)
    for entry in catalogue():
        if entry.op.startswith("faithful_ops::") and overload_of(entry.op) is None:
            raise ValueError(f"{entry.function.__name__} is entered for {entry.op}, which no `own_op` declares.")
    return library


def _install(patches: Sequence[Patch]) -> None:
    global _installed
    if _installed is None:
        private.require_all()
        _define_own_ops()
        with contextlib.ExitStack() as stack:
            stack.enter_context(patched([*patches, *isolation.PATCHES]))
            _installed = stack.pop_all()


def _uninstall_if_idle() -> None:
    global _installed
    if _installed is not None and _registered is None and not _calls:
        stack, _installed = _installed, None
        stack.close()


def set_registered(options: Options | None, patches: Sequence[Patch]) -> Options | None:
    """Set the options of the whole process, and return those before."""
    global _registered
    with _lock:
        if options is not None:
            _install(patches)
        before, _registered = _registered, options
        _uninstall_if_idle()
        return before


@contextlib.contextmanager
def for_this_call(options: Options, patches: Sequence[Patch]) -> Iterator[None]:
    global _calls
    with isolation.interruptible(), _export_lock:
        with _lock:
            _install(patches)
            _calls += 1
        try:
            with holding(_this_call, options):
                yield
        finally:
            with _lock:
                _calls -= 1
                _uninstall_if_idle()
