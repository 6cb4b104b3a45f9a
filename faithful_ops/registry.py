"""The table of everything that we export in our own way, and the decorators that add to it.

A kernel turns an ATen call into ONNX nodes. A decomposition turns it into other ATen calls, and is written in torch.
A traced form runs in place of a torch function that does its harm while the model is traced, by fixing a symbolic
size or by reading a tensor's values. docs/contributing.md shows one of each.
"""

import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

import torch

FAMILIES = (
    "embedding_bag",
    "fft",
    "complex",
    "arithmetic",
    "rounding",
    "optimizer",
    "math",
    "arguments",
    "guards",
    "linalg",
    "missing",
    "state",
    "quantized",
)

Function = TypeVar("Function", bound=Callable[..., Any])
Call: TypeAlias = SimpleNamespace
"""A call's arguments, under the names and with the defaults of the entry's function: `call.self`, `call.dim`."""
Condition: TypeAlias = Callable[[Call], Any]

_PYTHON_MODULES = ("_operator", "builtins", "math", "torch")
_DEFINED_LATER = ("faithful_ops", "quantized_decomposed", "torchvision", "transformers")
"""The ops of these namespaces exist only once their owner has defined them."""
_SPELLING_OF = "2.13."
"""Ops come and go between releases. In this torch, an op that is not found is misspelt; in others it is passed over."""


@dataclass(frozen=True)
class Entry:
    """One override of one ATen overload, or of one torch function."""

    op: str
    """The overload, as torchlib spells it: "aten::add.Tensor"."""
    family: str
    function: Callable[..., Any]
    fixes: str
    """What goes wrong without it."""
    bound: str
    """How far its result can be from the right one."""
    inputs: tuple[str, ...] = ("real",)
    """The calls that it takes: those with "real" inputs only, those with a "complex" input, or both."""
    when: Condition | None = None
    """Which of those calls it takes. The others are exported as if the entry were not there."""
    promotes: bool = False
    """It does its own type promotion, so it gets Python scalars and tensors as the model gave them."""
    takes_half: bool | Condition = False
    """It gets half-precision tensors as they are. Otherwise it gets float32, and its results are rounded after."""
    on_tensors: bool = False
    """It is a decomposition, and not a kernel."""
    original: Any = None
    """For a traced form, the function that it stands in for. `op` is then that function's name."""

    def applies(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return self.when is None or bool(self.when(call_of(self.function, args, kwargs)))

    def keeps_half(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        trait = self.takes_half
        return bool(trait(call_of(self.function, args, kwargs))) if callable(trait) else trait


@dataclass(frozen=True)
class OwnOp:
    """An op that ATen lacks, which a decomposition or a traced form calls so as to reach a kernel."""

    schema: str
    eager: Callable[..., Any]
    """Computes it in PyTorch, which `verify` does to find the op at fault."""
    traced: Callable[..., Any]
    """Gives empty tensors of the results' shapes and types."""


_ENTRIES: dict[tuple[Any, str, str, bool], Entry] = {}
_OWN_OPS: list[OwnOp] = []

_signature = functools.cache(inspect.signature)


def call_of(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    bound = _signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return Call(**bound.arguments)


def per_axis(option: int | Sequence[int], axes: int) -> list[int]:
    """A window's stride or padding for each axis. ATen lets one number stand for all of them."""
    items = [option] if isinstance(option, int) else list(option)
    return items * (axes // len(items))


def overload_of(op: str) -> Any:
    """The FX target that an entry's `op` stands for, or None if there is no such op at present."""
    namespace, name, overload = re.split(r"::|\.", f"{op}.default")[:3]
    if namespace in _PYTHON_MODULES:
        return getattr(importlib.import_module(namespace), name, None)
    return getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None)


def _problem_with(entry: Entry) -> str | None:
    is_op = entry.original is None
    if is_op and (not re.fullmatch(r"\w+::\w+(\.\w+)?", entry.op) or entry.op.endswith(".default")):
        return 'it is not spelt as "aten::add.Tensor" or "aten::sin" is'
    checked = torch.__version__.startswith(_SPELLING_OF) and entry.op.partition("::")[0] not in _DEFINED_LATER
    if is_op and checked and overload_of(entry.op) is None:
        return "torch has no such op"
    if entry.family not in FAMILIES:
        return f"the family {entry.family!r} is none of {', '.join(FAMILIES)}"
    if not entry.inputs or not set(entry.inputs) <= {"real", "complex"}:
        return f'inputs is {entry.inputs!r}, and must hold "real", "complex" or both'
    if not (entry.fixes and entry.bound):
        return "it must say what it fixes, and its bound"
    if entry.when is not None and not callable(entry.when):
        return "`when` must be a function of the call"
    if entry.promotes and entry.when is not None:
        return "a kernel that promotes must take every call, since the stock promotion has been skipped by then"
    if any(_key(entry, inputs) in _ENTRIES for inputs in entry.inputs):
        return f"the family {entry.family!r} has an entry for it already"
    return None


def _key(entry: Entry, inputs: str) -> tuple[Any, str, str, bool]:
    return entry.original or entry.op, entry.family, inputs, entry.on_tensors


def _entering(ops: Sequence[str], **traits: Any) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        for op in ops:
            entry = Entry(op, function=function, **traits)
            if problem := _problem_with(entry):
                raise ValueError(f"{function} cannot be entered for {op}: {problem}.")
            _ENTRIES.update({_key(entry, inputs): entry for inputs in entry.inputs})
        return function

    return enter


def kernel(
    *ops: str,
    family: str,
    fixes: str,
    bound: str,
    inputs: tuple[str, ...] = ("real",),
    when: Condition | None = None,
    promotes: bool = False,
    takes_half: bool | Condition = False,
) -> Callable[[Function], Function]:
    """Enter a function on ONNX values as the translation of `ops`. `Entry` explains each trait."""
    return _entering(
        ops, family=family, fixes=fixes, bound=bound, inputs=inputs, when=when, promotes=promotes, takes_half=takes_half
    )


def decomposition(
    *ops: str,
    family: str,
    fixes: str,
    bound: str,
    inputs: tuple[str, ...] = ("real",),
    when: Condition | None = None,
    takes_half: bool | Condition = False,
) -> Callable[[Function], Function]:
    """Enter a function on torch tensors as the definition of `ops`. It goes before any kernel for them."""
    return _entering(
        ops, family=family, fixes=fixes, bound=bound, inputs=inputs, when=when, takes_half=takes_half, on_tensors=True
    )


def traced_as(*originals: Any, family: str, when: Condition | None = None) -> Callable[[Function], Function]:
    """Trace this function in place of `originals`. A call that does not fit its signature is left to torch.

    An original that is private to torch is given by its name in private.py.
    """
    traits = {"family": family, "when": when, "fixes": "tracing fails, or fixes a size", "bound": "that of its ops"}

    def enter(function: Function) -> Function:
        for original in originals:
            _entering([getattr(original, "__name__", original)], original=original, **traits)(function)
        return function

    return enter


def own_op(schema: str, *, eager: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare `torch.ops.faithful_ops.<name>`, with this function for its shapes. The first export defines it."""

    def declare(traced: Function) -> Function:
        _OWN_OPS.append(OwnOp(schema, eager, traced))
        return traced

    return declare


@functools.cache
def define_own_ops() -> torch.library.Library:
    """The cache keeps the library alive, and with it the ops: a traced program may outlive its export."""
    library = torch.library.Library("faithful_ops", "FRAGMENT")
    for own in _OWN_OPS:
        name = library.define(own.schema)
        library.impl(name, own.eager, "CompositeExplicitAutograd")
        torch.library.register_fake(f"faithful_ops::{name}", own.traced, lib=library)
    for entry in catalogue():
        if entry.op.startswith("faithful_ops::") and overload_of(entry.op) is None:
            raise ValueError(f"{entry.function.__name__} is entered for {entry.op}, which no `own_op` declares.")
    return library


def import_all(package: str) -> None:
    """Import every module under `package`, so that its decorators run."""
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)


def catalogue() -> tuple[Entry, ...]:
    """Every override: its ATen op, family and function, what it fixes, and its error bound."""
    entries = {entry for entry in _ENTRIES.values() if entry.original is None}
    return tuple(sorted(entries, key=lambda e: (FAMILIES.index(e.family), e.op, e.on_tensors, e.inputs)))


def traced_forms() -> list[Entry]:
    return [entry for entry in _ENTRIES.values() if entry.original is not None]


def by_overload(on_tensors: bool) -> dict[Any, list[Entry]]:
    """The decompositions or the kernels of each op, in the order to try them: those with a `when` go first.

    Among those, a later family goes first, since it is the more particular one.
    """
    found: dict[Any, list[Entry]] = {}
    for entry in sorted(catalogue(), key=lambda entry: (entry.when is None, -FAMILIES.index(entry.family))):
        if entry.on_tensors == on_tensors and (overload := overload_of(entry.op)) is not None:
            found.setdefault(overload, []).append(entry)
    return found
