"""The one way in which the package replaces a function of torch's, or a model's `forward`, and puts it back."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from faithful_ops.frontend import private


def _hooked(original: Any, hook: Callable[..., Any], thread: int | None) -> Any:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Dynamo reads this function if a branch of `torch.cond` calls it, and could not follow a hook.
        is_ours = not torch.compiler.is_dynamo_compiling() and thread in (None, threading.get_ident())
        return hook(original, *args, **kwargs) if is_ours else original(*args, **kwargs)

    return call


@contextlib.contextmanager
def patched(hooks: Mapping[str, Callable[..., Any]], *, all_threads: bool = False) -> Iterator[None]:
    """Inside, this thread's calls of each function named in `private.PATCHED` go to `hook(original, ...)`."""
    assert hooks.keys() <= private.PATCHED.keys()
    # All are found before any is changed, so that a failure leaves torch as it was.
    places = [private.NAMES.locate(name) for name in hooks]
    with contextlib.ExitStack() as undo:
        for hook, (owner, attribute) in zip(hooks.values(), places, strict=True):
            original = getattr(owner, attribute)
            undo.callback(setattr, owner, attribute, original)
            setattr(owner, attribute, _hooked(original, hook, None if all_threads else threading.get_ident()))
        yield


@contextlib.contextmanager
def around_forward(model: Any, hook: Callable[..., Any]) -> Iterator[None]:
    """Inside, a call of the model's `forward` goes to `hook(forward, args, kwargs)`, unless the model calls itself."""
    forward, attributes, is_inside = model.forward, vars(model), False

    @functools.wraps(forward)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        if is_inside:
            return forward(*args, **kwargs)
        is_inside = True
        try:
            return hook(forward, args, kwargs)
        finally:
            is_inside = False

    had_its_own, attributes["forward"] = "forward" in attributes, hooked
    try:
        yield
    finally:
        attributes.update(forward=forward) if had_its_own else attributes.pop("forward", None)
