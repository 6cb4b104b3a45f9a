"""The one way in which the package replaces a function of torch's, and puts it back."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from faithful_ops.frontend import private


@dataclass(frozen=True)
class Patch:
    """Calls of a function in torch go to `hook(original, *args, **kwargs)`."""

    name: str
    """The function's name in private.py."""
    hook: Callable[..., Any]
    parameters: tuple[str, ...] = ()
    """The names of the parameters that the hook relies on."""

    def locate(self) -> tuple[Any, str]:
        owner, attribute = private.locate(self.name)
        if not set(self.parameters) <= set(inspect.signature(getattr(owner, attribute)).parameters):
            raise private.moved(self.name)
        return owner, attribute


def _hooked(original: Any, hook: Callable[..., Any], thread: int | None) -> Any:
    if isinstance(original, classmethod):
        return classmethod(_hooked(original.__func__, hook, thread))

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs) if thread in (None, threading.get_ident()) else original(*args, **kwargs)

    return call


@contextlib.contextmanager
def patched(patches: Sequence[Patch], *, this_thread: bool = False) -> Iterator[None]:
    """Put the patches in for the length of the block. With `this_thread`, other threads reach the originals."""
    # All are found before any is changed, so that a failure leaves torch as it was.
    places = [patch.locate() for patch in patches]
    with contextlib.ExitStack() as undo:
        for patch, (owner, attribute) in zip(patches, places, strict=True):
            original = inspect.getattr_static(owner, attribute)
            undo.callback(setattr, owner, attribute, original)
            setattr(owner, attribute, _hooked(original, patch.hook, threading.get_ident() if this_thread else None))
        yield
