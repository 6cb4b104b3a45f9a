"""Choosing and calling the translation of each FX node."""

import functools
import importlib
import inspect
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch.onnx._internal.exporter import _registration
from torch.utils._pytree import tree_leaves

from faithful_ops.exporter.options import Options
from faithful_ops.exporter.precision import Translation, onnx_type, with_exact_scalars, with_one_rounding
from faithful_ops.kernels.catalogue import Kernel, catalogue
from faithful_ops.kernels.graph import op


class RefusedError(ValueError):
    """A call that cannot be exported faithfully. The message names the op, the cause and the way out."""


def target_of(op_name: str) -> Any:
    """The FX target that a catalogue name stands for, or None if this torch has no such op."""
    namespace, name, overload = re.split(r"::|\.", f"{op_name}.default")[:3]
    if namespace in ("_operator", "math", "torch"):
        return getattr(importlib.import_module(namespace), name, None)
    return getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None)


def named_arguments(node: torch.fx.Node) -> dict[str, Any]:
    """An ATen call's arguments in schema order, with the defaults filled in."""
    target: Any = node.target
    return {
        argument.name: node.args[i] if i < len(node.args) else node.kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(target._schema.arguments)
    }


def tensors_in(arguments: Any) -> list[torch.Tensor]:
    """The traced tensors of the FX nodes in `arguments`."""
    values = (leaf.meta.get("val") for leaf in tree_leaves(arguments) if isinstance(leaf, torch.fx.Node))
    return [value for value in tree_leaves(list(values)) if isinstance(value, torch.Tensor)]


def source_line(node: torch.fx.Node) -> str | None:
    """The last line outside torch that led to this node, as `path:12`."""
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])]
    return ":".join((own or frames)[-1]) if frames else None


def _has_complex(arguments: Any) -> bool:
    return any(tensor.is_complex() for tensor in tensors_in(arguments))


def _computes_on_values(target: Any) -> bool:
    """Whether an op means the same in float32. A bit cast does not, and of a third party's op we cannot tell."""
    known = getattr(target, "namespace", None) in ("aten", "prims", "torchvision")
    return known and target is not torch.ops.aten.view.dtype


def _chosen_kernels(options: Options) -> Iterator[tuple[Any, Kernel]]:
    for kernel in catalogue():
        if kernel.family in options and not kernel.on_tensors and (target := target_of(kernel.op)) is not None:
            yield target, kernel


@functools.cache
def _keywords(function: Translation) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)


def _context(node: torch.fx.Node | None, options: Options, stock: Translation | None) -> dict[str, Callable[[], Any]]:
    """What a kernel can ask for, by having a keyword-only parameter of that name."""
    always = {"reference": lambda: options.reference, "stock": lambda: stock}
    if node is None:
        return always
    return {
        **always,
        "result_type": lambda: onnx_type(tensors_in(node)[0].dtype),
        "traced_on": lambda: tensors_in(node)[0].device.type,
        "traced_input": lambda: tensors_in(node.args[0])[0],
        "results_read": lambda: {user.args[1] for user in node.users if user.target is operator.getitem and user.users},
        "complex_inputs": lambda: [name for name, value in named_arguments(node).items() if _has_complex(value)],
    }


def _call_kernel(
    kernel: Kernel, options: Options, node: torch.fx.Node | None, stock: Translation | None, args: Any, kwargs: Any
) -> Any:
    asked = _keywords(kernel.function)
    context = {name: get() for name, get in _context(node, options, stock).items() if name in asked}
    try:
        result = kernel.function(*args, **kwargs, **context)
    except ValueError as error:
        where = f" at {line}" if node is not None and (line := source_line(node)) else ""
        raise RefusedError(f"faithful_ops cannot export {kernel.op}{where}: {error}") from None
    if result is NotImplemented:
        return result
    # The exporter renames what it gets back, so that must not be an input, or be there twice.
    taken = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, ir.Value)]
    results = []
    for value in result if isinstance(result, tuple | list) else [result]:
        results.append(op.Identity(value) if any(value is other for other in taken) else value)
        taken.append(value)
    return results if isinstance(result, tuple | list) else results[0]


def _entry(kernel: Kernel, options: Options, stock: Translation | None) -> Translation:
    """A kernel in the form that torch's registry takes."""

    def translate(*args: Any, **kwargs: Any) -> Any:
        result = _call_kernel(kernel, options, None, stock, args, kwargs)
        return stock(*args, **kwargs) if result is NotImplemented and stock else result

    # torch 2.7 and 2.8 match a function's parameters against the op's. Having none, it matches every call.
    vars(translate).update(kernel=kernel, __signature__=inspect.Signature())
    translate.__annotations__ = {}
    translate.__name__ = kernel.function.__name__
    return translate


def _candidates(registry: Any, target: Any, is_complex: bool) -> list[Any]:
    return [entry for entry in registry.get_decomps(target) if entry.is_complex == is_complex]


def standalone_table(options: Options) -> dict[Any, Translation]:
    registry = _registration.ONNXRegistry.from_torchlib()
    table = {}
    for target, kernel in _chosen_kernels(options):
        if "real" in kernel.inputs:
            stock = (entry.onnx_function for entry in _candidates(registry, target, False) if not entry.is_custom)
            table[target] = _entry(kernel, options, next(stock, None))
    return table


class Translator:
    """Our part in one export. It adds the kernels to the export's registry, under the user's own."""

    def __init__(self, options: Options, registry: Any) -> None:
        self.options = options
        self.registry = registry
        self.overridden: set[str] = set()
        self._stock = _registration.ONNXRegistry()
        self._stock.functions = {key: list(entries) for key, entries in registry.functions.items()}
        self._entries: dict[Translation, Kernel] = {}
        for target, kernel in _chosen_kernels(options):
            entry = _entry(kernel, options, None)
            self._entries[entry] = kernel
            for inputs in kernel.inputs:
                registry.register_op(target, entry, is_complex=inputs == "complex")

    def _first(self, node: torch.fx.Node) -> Any:
        if node.op != "call_function":
            return None
        return next(iter(_candidates(self.registry, node.target, _has_complex((node.args, node.kwargs)))), None)

    def kernel_for(self, node: torch.fx.Node) -> Kernel | None:
        """Our kernel for this node, unless the user's own translation wins."""
        first = self._first(node)
        kernel = None if first is None else self._entries.get(first.onnx_function)
        # As in `x * 1j`: without the complex family, the stock promotion makes x complex.
        return None if kernel is not None and kernel.promotes and _has_complex(node) else kernel

    def is_users(self, node: torch.fx.Node) -> bool:
        """Whether the user gave a translation for this node."""
        first = self._first(node)
        if first is None or not first.is_custom:
            return False
        return first.onnx_function not in self._entries and not hasattr(first.onnx_function, "kernel")

    def dispatch(self, node: torch.fx.Node, stock_dispatch: Callable[..., Any]) -> tuple[Translation | None, str]:
        kernel = self.kernel_for(node)
        if kernel is None:
            function, message = stock_dispatch(node, self.registry)
            if function is None or self.is_users(node) or not _computes_on_values(node.target):
                return function, message
            kernel = getattr(function, "kernel", None)
        else:
            function, message = self._bound(kernel, node, stock_dispatch), "faithful_ops"
        if "arithmetic" in self.options:
            function = with_exact_scalars(function, tensors_in((node, node.args, node.kwargs)))
        if "rounding" in self.options and not (kernel and kernel.widens):
            function = with_one_rounding(function, tensors_in(node), tensors_in((node.args, node.kwargs)))
        return function, message

    def _bound(self, kernel: Kernel, node: torch.fx.Node, stock_dispatch: Callable[..., Any]) -> Translation:
        def stock(*args: Any, **kwargs: Any) -> Any:
            function, message = stock_dispatch(node, self._stock)
            if function is None:
                raise RefusedError(f"{kernel.op} has no translation for these arguments: {message}")
            return function(*args, **kwargs)

        def translate(*args: Any, **kwargs: Any) -> Any:
            result = _call_kernel(kernel, self.options, node, stock, args, kwargs)
            if result is NotImplemented:
                return stock(*args, **kwargs)
            self.overridden.add(kernel.op)
            return result

        translate.__qualname__ = kernel.function.__name__
        return translate
