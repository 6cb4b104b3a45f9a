"""For processes that export hundreds of small programs."""

import functools
from typing import Any

from torch.onnx._internal.exporter import _registration


def cache_torchlib_signatures() -> None:
    """torch spends most of a small export reading the same 700 signatures again. Keep the stock table instead."""
    registry = _registration.ONNXRegistry
    build = functools.cache(registry.from_torchlib)

    def from_torchlib(cls: Any, *args: Any, **kwargs: Any) -> Any:
        stock, copy = build(*args, **kwargs), cls()
        vars(copy).update(vars(stock), functions={op: list(entries) for op, entries in stock.functions.items()})
        return copy

    registry.from_torchlib = classmethod(from_torchlib)
