"""For processes that export hundreds of small programs.

Most of a small export is torch rebuilding tables that never change. Keeping them leaves every file as it would be.
"""

import atexit
import contextlib
import functools
import gc
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._export.utils
from torch._subclasses import fake_impls
from torch.export import exported_program
from torch.onnx._internal.exporter import _registration

ORIGINALS: list[tuple[Any, str, Any]] = []
"""Each attribute of torch that has been replaced: its owner, its name and its own value."""


def _replace(owner: Any, name: str, value: Any) -> None:
    ORIGINALS.append((owner, name, inspect.getattr_static(owner, name)))
    setattr(owner, name, value)


def _keep_torchlib_signatures() -> None:
    """Each export reads the signatures of 700 translations."""
    registry = _registration.ONNXRegistry
    build = functools.cache(registry.from_torchlib)

    def from_torchlib(cls: Any, *args: Any, **kwargs: Any) -> Any:
        stock, copy = build(*args, **kwargs), cls()
        vars(copy).update(vars(stock), functions={op: list(entries) for op, entries in stock.functions.items()})
        return copy

    _replace(registry, "from_torchlib", classmethod(from_torchlib))


def _keep_composite_ops() -> None:
    """Each export lists all composite ops once for every namespace."""
    for name in ("_materialize_cpp_cia_ops", "_is_preservable_cia_op"):
        _replace(torch._export.utils, name, functools.cache(getattr(torch._export.utils, name)))


def _keep_composite_overrides() -> None:
    """Each export gives a dozen kernels to each of 500 ops, one by one. Let torch do that once, and then repeat it."""
    override, rules = exported_program._override_composite_implicit_decomp, fake_impls.op_implementations_dict
    composite, kept = torch._C.DispatchKey.CompositeImplicitAutograd, {}

    @functools.wraps(override)
    @contextlib.contextmanager
    def repeated(table: dict[Any, Callable[..., Any]]) -> Iterator[None]:
        before = {op: op.py_kernels for op in table}
        # An op whose own kernels have changed is recorded anew.
        new = {op: dict(kernels) for op, kernels in before.items() if op not in kept or kept[op][0] != kernels}
        with override({op: table[op] for op in new}):
            kept.update({op: (own, dict(op.py_kernels), rules.get(op)) for op, own in new.items()})
        try:
            for op, function in table.items():
                _, kernels, rule = kept[op]
                op.py_kernels = kernels | {composite: function}
                op._dispatch_cache.clear()
                if rule is not None:
                    rules.setdefault(op, rule)
            yield
        finally:
            for op, kernels in before.items():
                op.py_kernels = kernels
                op._dispatch_cache.clear()
                rules.pop(op, None)

    _replace(exported_program, "_override_composite_implicit_decomp", repeated)


@functools.cache
def make_exports_quick() -> None:
    _keep_torchlib_signatures()
    _keep_composite_ops()
    if torch.__version__.startswith("2.13."):  # It rests on the details of that version.
        _keep_composite_overrides()
    # Each full collection walks the million objects that importing torch has made.
    gc.freeze()
    atexit.register(gc.unfreeze)  # or extension modules report their objects as leaked
    gc.set_threshold(50_000, 20, 100)
