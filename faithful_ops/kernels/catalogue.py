"""The list of kernels, and the decorator that adds to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

FAMILIES = ("embedding_bag", "fft", "complex", "arithmetic", "rounding", "optimizer", "math", "arguments")

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Kernel:
    """One override of one ATen overload."""

    op: str
    """The overload, as torchlib spells it: "aten::add.Tensor"."""
    family: str
    function: Callable[..., Any]
    fixes: str
    """What goes wrong without it."""
    bound: str
    """How far its result can be from the right one."""
    inputs: tuple[str, ...] = ("real",)
    """The nodes that it takes: those with "real" inputs only, those with a "complex" input, or both."""
    promotes: bool = False
    """It does its own type promotion, so it gets Python scalars and tensors as the model gave them."""
    widens: bool = False
    """It handles half precision itself. Other kernels get float32 in its place, and are rounded after."""
    on_tensors: bool = False
    """It is a rule over torch tensors that rewrites the FX graph, not a translation to ONNX."""


_KERNELS: list[Kernel] = []


def kernel(*ops: str, family: str, fixes: str, bound: str, **traits: Any) -> Callable[[Function], Function]:
    """Enter a function in the catalogue as the translation of `ops`. See docs/adding-a-kernel.md."""

    def enter(function: Function) -> Function:
        _KERNELS.extend(Kernel(op, family, function, fixes, bound, **traits) for op in ops)
        return function

    return enter


def catalogue() -> tuple[Kernel, ...]:
    """Every override: its ATen op, family and function, what it fixes, and its error bound."""
    return tuple(sorted(_KERNELS, key=lambda entry: (FAMILIES.index(entry.family), entry.op)))
