"""Choosing and calling the translation of each FX node."""

import contextlib
import dataclasses
import functools
import inspect
import logging
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.fx import Node

from faithful_ops.frontend import private
from faithful_ops.frontend.nodes import RESULTS_READ, has_complex, named_arguments, source_line, tensors_in, traced
from faithful_ops.frontend.options import Options
from faithful_ops.frontend.precision import (
    Translation,
    in_float32,
    with_exact_scalars,
    with_lasting_constants,
    with_one_rounding,
    with_signed_zeros,
)
from faithful_ops.onnx.context import Context, RefusedError, using
from faithful_ops.onnx.graph import op
from faithful_ops.registry import Entry, by_overload, define_own_ops

TORCHLIB_OPSET = 18
Table = Mapping[Any, Any]
"""As `custom_translation_table`."""

_CASTS = (torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default)
"""A cast is itself the one rounding, so it needs no others around it."""


class NoTranslationError(NotImplementedError):
    """Neither we, nor torchlib, nor the user has a translation of an op."""


def _computes_on_values(target: Any) -> bool:
    """Whether an op means the same in float32. A bit cast does not, and of a third party's op we cannot tell."""
    known = getattr(target, "namespace", None) in ("aten", "prims", "torchvision", "faithful_ops")
    return known and target is not torch.ops.aten.view.dtype


@contextlib.contextmanager
def _naming_refusals(kernel: Entry, node: Node | None) -> Iterator[None]:
    try:
        yield
    except RefusedError as refusal:
        raise refusal.at(kernel.op, None if node is None else source_line(node)) from None


def _run_kernel(kernel: Entry, *args: Any, **kwargs: Any) -> Any:
    result = kernel.function(*args, **kwargs)
    # The exporter renames what it gets back, so that must not be an input, or be there twice.
    taken = [leaf for leaf in private.tree_leaves((args, kwargs)) if isinstance(leaf, ir.Value)]
    results = []
    for value in result if isinstance(result, tuple | list) else [result]:
        results.append(op.Identity(value) if any(value is other for other in taken) else value)
        taken.append(value)
    return results if isinstance(result, tuple | list) else results[0]


def _no_translation(op_name: str) -> RefusedError:
    return RefusedError("there is no translation for these arguments", "write it with other ops").at(op_name, None)


class _Registered:
    """The kernels of one op, in the form that torch's registry takes. Called so, they know nothing of the node."""

    # torch 2.7 and 2.8 match a function's parameters against the op's. Having none, it matches every call.
    __signature__ = inspect.Signature()

    def __init__(self, kernels: Sequence[Entry], facts: Context) -> None:
        self.kernels, self._facts = kernels, facts
        self.__name__ = self.__qualname__ = kernels[0].function.__name__
        self.__annotations__ = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with using(self._facts), _naming_refusals(self.kernels[0], None):
            if kernel := next((kernel for kernel in self.kernels if kernel.applies(args, kwargs)), None):
                return with_lasting_constants(_run_kernel)(kernel, *args, **kwargs)
        assert self._facts.stock is not None
        return self._facts.stock(*args, **kwargs)


def _candidates(registry: Any, target: Any, is_complex: bool) -> list[Any]:
    return [entry for entry in registry.get_decomps(target) if entry.is_complex == is_complex]


def _chosen_kernels(options: Options, inputs: str) -> Iterator[tuple[Any, list[Entry]]]:
    for target, kernels in by_overload(on_tensors=False).items():
        if chosen := [kernel for kernel in kernels if kernel.family in options and inputs in kernel.inputs]:
            yield target, chosen


def _stock_registry(opset: int) -> Any:
    # The exporter builds one too, and says then which optional packages are missing.
    log = logging.getLogger(private.ONNXRegistry.__module__)
    with contextlib.ExitStack() as after:
        after.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)
        # torch 2.7 translates in torchlib's opset whatever is asked for.
        return private.ONNXRegistry.from_torchlib(*[opset] * (torch.__version__ >= "2.8"))


def standalone_table(options: Options) -> dict[Any, Translation]:
    registry = functools.cache(lambda: _stock_registry(TORCHLIB_OPSET))

    def stock(target: Any, *args: Any, **kwargs: Any) -> Any:
        if not (candidates := _candidates(registry(), target, False)):
            raise _no_translation(str(target))
        return candidates[0].onnx_function(*args, **kwargs)

    return {
        op: _Registered(kernels, dataclasses.replace(options.context, op=op, stock=functools.partial(stock, op)))
        for op, kernels in _chosen_kernels(options, "real")
    }


def written_opset(asked: int | None) -> int:
    """The opset in which the graph is translated, when this one is asked for."""
    return max(asked or private.default_opset, TORCHLIB_OPSET)


def users_own(table: Table | None) -> Table:
    """Without what came from `translation_table`."""
    return {op: function for op, function in (table or {}).items() if not isinstance(function, _Registered)}


class Translator:
    """Our part in one export. Its registry has the stock translations, our kernels above them, and then the user's."""

    def __init__(self, options: Options, opset: int, users: Table) -> None:
        private.require_all()
        define_own_ops()
        self.options, self.opset, self.users = options, opset, users
        self.registry = _stock_registry(opset)
        self.context = dataclasses.replace(options.context, opset=self.registry.opset_version)
        self.applied: list[tuple[Node | None, Entry]] = []
        """Each entry that has been used, with its node. One that ran inside a decomposition has none."""
        self.refusals: dict[Node, RefusedError] = {}
        """The nodes that a decomposition refused. They are reported when their turn to be translated comes."""
        self.decompositions = by_overload(on_tensors=True)
        self._stock = private.ONNXRegistry()
        self._stock.functions = {key: list(entries) for key, entries in self.registry.functions.items()}
        for inputs in ("real", "complex"):
            for target, kernels in _chosen_kernels(options, inputs):
                self.registry.register_op(target, _Registered(kernels, self.context), is_complex=inputs == "complex")
        for target, given in users.items():
            # torch 2.7 and 2.8 take a list, of which the first that fits a call wins.
            for function in reversed(given) if isinstance(given, Sequence) else [given]:
                self.registry.register_op(target, function)

    def _first(self, node: Node) -> Any:
        if node.op != "call_function":
            return None
        return next(iter(_candidates(self.registry, node.target, has_complex((node.args, node.kwargs)))), None)

    def kernels_for(self, node: Node) -> Sequence[Entry]:
        """Our kernels for this node's op, unless the user's own translation wins."""
        first = self._first(node)
        if first is None or not isinstance(first.onnx_function, _Registered):
            return ()
        # As in `x * 1j`: without the complex family, the stock promotion makes x complex.
        return [kernel for kernel in first.onnx_function.kernels if not (kernel.promotes and has_complex(node))]

    def is_users(self, node: Node) -> bool:
        """Whether the user gave a translation for this node."""
        first = self._first(node)
        return first is not None and first.is_custom and not isinstance(first.onnx_function, _Registered)

    def skips_promotion(self, node: Node) -> bool:
        return node in self.refusals or any(kernel.promotes for kernel in self.kernels_for(node))

    def translation_of(self, node: Node) -> Translation:
        if node in self.refusals:
            raise self.refusals[node]
        if kernels := self.kernels_for(node):
            return self._bound(kernels, node)
        function, message = private.dispatch(node, self.registry)
        if function is None and "complex" in self.options and isinstance(node.target, private.HigherOrderOperator):
            # Control flow only hands its operands on, and a pair is a tensor like any other.
            function = next((entry.onnx_function for entry in self.registry.get_decomps(node.target)), None)
        if function is None:
            raise NoTranslationError(f"No ONNX function found for {node.target!r}. {message}.")
        is_left_alone = self.is_users(node) or not _computes_on_values(node.target)
        return function if is_left_alone else self._precise_stock(function, node)

    def _exact(self, function: Translation, node: Node) -> Translation:
        if "arithmetic" not in self.options:
            return function
        function = with_exact_scalars(function, tensors_in((node, node.args, node.kwargs)))
        return with_signed_zeros(function, (*node.args, *node.kwargs.values()))

    def _precise_stock(self, function: Translation, node: Node) -> Translation:
        function = self._exact(function, node)
        if "rounding" not in self.options or node.target in _CASTS:
            return function
        if node.target is torch.ops.aten.scaled_dot_product_attention.default and self.context.target.half_ops:
            # A GPU's quickest attention takes half types only. It rounds the weights in between, in eager too.
            return function
        return with_one_rounding(function, tensors_in(node), tensors_in((node.args, node.kwargs)), self.context.target)

    def _context_of(self, node: Node, stock: Translation) -> Context:
        read: Iterator[Any] = (x.args[1] for x in node.users if x.target is operator.getitem and x.users)
        has_schema = isinstance(node.target, private.OpOverload)
        return dataclasses.replace(
            self.context,
            op=node.target,
            stock=stock,
            traced=named_arguments(node.target, traced(node.args), traced(node.kwargs)) if has_schema else {},
            traced_results=lambda: tensors_in(node),
            results_read={*read, *node.meta.get(RESULTS_READ, ())},
        )

    def _bound(self, kernels: Sequence[Entry], node: Node) -> Translation:
        def stock(*args: Any, **kwargs: Any) -> Any:
            function, _ = private.dispatch(node, self._stock)
            if function is None:
                raise _no_translation(kernels[0].op)
            return function(*args, **kwargs)

        def translate(*args: Any, **kwargs: Any) -> Any:
            with using(self._context_of(node, stock)), _naming_refusals(kernels[0], node):
                kernel = next((kernel for kernel in kernels if kernel.applies(args, kwargs)), None)
                if kernel is None:
                    return self._precise_stock(stock, node)(*args, **kwargs)
                function = self._exact(functools.partial(_run_kernel, kernel), node)
                if "rounding" in self.options and not kernel.keeps_half(args, kwargs):
                    function = in_float32(function, tensors_in(node), tensors_in((node.args, node.kwargs)))
                result = function(*args, **kwargs)
            self.applied.append((node, kernel))
            return result

        return translate
