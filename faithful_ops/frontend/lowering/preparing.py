"""Decomposing a program and promoting its types, by torch's own steps with ours in between."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from faithful_ops.frontend import private
from faithful_ops.frontend.lowering import bag_results
from faithful_ops.frontend.lowering.assertions import kept_assertions
from faithful_ops.frontend.lowering.bag_groups import group_bags
from faithful_ops.frontend.lowering.choosing import keep_ours_whole
from faithful_ops.frontend.lowering.error_checks import keeping_checks
from faithful_ops.frontend.lowering.expanding import with_any_strides, with_new_slice_lengths, with_plain_ops
from faithful_ops.frontend.lowering.rewriting import apply_decompositions
from faithful_ops.frontend.lowering.write_backs import write_back_exactly
from faithful_ops.frontend.nodes import graph_modules, tensors_in
from faithful_ops.frontend.state import explicit_conversions
from faithful_ops.frontend.translation import Translator
from faithful_ops.ops.symbolic import in_example, is_symbolic

_REMEDIES: dict[str, Callable[[ExportedProgram], ExportedProgram]] = {
    "Cannot view a tensor|view size is not compatible": with_any_strides,
    "should have been constant, but got": with_new_slice_lengths,
}
"""By torch's error: an edit of the graph after which its second trace may succeed."""


def _mended_and_decomposed(
    program: ExportedProgram, table: dict[Any, Any], remedies: dict[str, Any]
) -> ExportedProgram:
    try:
        return program.run_decompositions(table)
    except (AssertionError, RuntimeError, ValueError) as error:
        if (cause := next((x for x in remedies if re.search(x, str(error))), None)) is None:
            raise
    others = {x: edit for x, edit in remedies.items() if x != cause}
    return _mended_and_decomposed(remedies[cause](program), table, others)


def _decomposed(program: ExportedProgram, table: dict[Any, Any], translator: Translator) -> ExportedProgram:
    if not translator.options.families:
        return program.run_decompositions(table)
    # Autograd has no part in inference, and fails on some complex views and on max_norm's in-place write.
    with torch.no_grad(), keeping_checks(), bag_results.with_true_shapes(program, translator):
        table = keep_ours_whole(table, translator) | explicit_conversions(program)
        program = with_plain_ops(program, translator.users) if "missing" in translator.options else program
        result = _mended_and_decomposed(program, table, _REMEDIES)
        if "arguments" in translator.options:
            write_back_exactly(result)
        result = apply_decompositions(result, translator)
    group_bags(result, translator)
    return result


def _as_plain_function(op: Any) -> Callable[..., Any]:
    """torch promotes the operands of ATen ops only, and removes only their assertions."""

    def unpromoted(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    return unpromoted


def _keep_output_casts(program: ExportedProgram) -> None:
    """Type promotion casts a half-precision output back, but the signature still names the float32 value."""
    outputs = next(iter(reversed(program.graph.nodes))).args[0]
    for spec, node in zip(program.graph_signature.output_specs, outputs, strict=True):
        if isinstance(node, Node) and node.all_input_nodes:
            wide = node.all_input_nodes[0]
            if wide.name == spec.arg.name:
                wide.name, node.name = node.name, wide.name


def _has_a_free_one(program: ExportedProgram) -> bool:
    """Capture ignores that a size is 1 in the example. A second trace that did not would take shortcuts, unnoticed."""
    sizes = (n for x in tensors_in(list(program.graph.nodes)) for n in x.shape)
    return any(is_symbolic(n) and in_example(n) == 1 for n in sizes)


def prepare(
    program: ExportedProgram, translator: Translator, is_ours: bool, on_decomposed: Callable[[ExportedProgram], None]
) -> ExportedProgram:
    """A program in which each op has a translation, or has been refused. `on_decomposed` sees it before promotion."""

    def decompose(table: dict[Any, Any]) -> ExportedProgram:
        on_decomposed(result := _decomposed(program, table, translator))
        checks = set(kept_assertions(result, on_sizes_too=not is_ours) if "guards" in translator.options else ())
        # The stock promotion would round a scalar to a half tensor's type before our kernel saw it.
        for node in (node for module in graph_modules(result) for node in module.graph.nodes):
            if node in checks or translator.skips_promotion(node):
                after.callback(setattr, node, "target", node.target)
                node.target = _as_plain_function(node.target)
        return result

    # The exporter's first step asks the program to decompose itself by a table, and then promotes the result.
    asked = private.copy_of(program)
    asked.run_decompositions = decompose
    # Promotion runs the graph again, and with autograd on, attention can give other strides than it just did.
    with contextlib.ExitStack() as after, torch.no_grad() if translator.options.families else contextlib.nullcontext():
        if translator.options.families and _has_a_free_one(program):
            after.enter_context(private.size_settings(backed_size_oblivious=True))
        ready = private.prepare_program(asked, registry=translator.registry)
    if translator.options.families:
        _keep_output_casts(ready)
    for module in graph_modules(ready):
        module.recompile()
    return ready
