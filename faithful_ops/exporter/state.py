"""Which options are in force, and the patches on torch that stand for as long as any are."""

import contextlib
import contextvars
import functools
import importlib
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from faithful_ops.exporter.options import Options

TESTED_TORCH = "2.7, 2.8, 2.13 and 2.16"


@dataclass(frozen=True)
class Patch:
    """Calls of a function in torch go to `hook(original, *args, **kwargs)`."""

    modules: tuple[str, ...]
    """Where the function lives. The first of these that exists counts."""
    name: str
    hook: Callable[..., Any]
    parameters: tuple[str, ...] = ()
    """The parameter names that the hook relies on."""


_lock = threading.RLock()
# torch.export keeps global state, so exports take turns.
_export_lock = threading.RLock()
_registered: Options | None = None
_this_call: contextvars.ContextVar[Options | None] = contextvars.ContextVar("faithful_ops", default=None)
_calls = 0
_originals: list[tuple[Any, str, Any]] = []


def active() -> Options | None:
    return _this_call.get() or _registered


def _locate(patch: Patch) -> tuple[Any, str]:
    *path, attribute = patch.name.split(".")
    for module in patch.modules:
        with contextlib.suppress(ImportError, AttributeError):
            owner = functools.reduce(getattr, path, importlib.import_module(module))
            if set(patch.parameters) <= set(inspect.signature(getattr(owner, attribute)).parameters):
                return owner, attribute
    raise RuntimeError(
        f"faithful_ops cannot hook into torch {torch.__version__}: {patch.modules[0]}.{patch.name} has moved "
        f"or changed. The tested versions of torch are {TESTED_TORCH}. Install one of those, or upgrade faithful_ops."
    )


def _hooked(original: Any, hook: Callable[..., Any]) -> Any:
    if isinstance(original, classmethod):
        return classmethod(_hooked(original.__func__, hook))

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return call


def _install(patches: Sequence[Patch]) -> None:
    if _originals:
        return
    # All are found before any is changed, so that a failure leaves torch as it was.
    for patch, (owner, attribute) in [(patch, _locate(patch)) for patch in patches]:
        original = inspect.getattr_static(owner, attribute)
        _originals.append((owner, attribute, original))
        setattr(owner, attribute, _hooked(original, patch.hook))


def _uninstall_if_idle() -> None:
    while _originals and _registered is None and not _calls:
        setattr(*_originals.pop())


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
    with _export_lock:
        with _lock:
            _install(patches)
            _calls += 1
        token = _this_call.set(options)
        try:
            yield
        finally:
            _this_call.reset(token)
            with _lock:
                _calls -= 1
                _uninstall_if_idle()
