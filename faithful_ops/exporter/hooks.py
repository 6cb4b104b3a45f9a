"""Where faithful_ops enters torch's exporter, in the order that an export passes through."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from faithful_ops._version import __version__
from faithful_ops.exporter import bag_results, state
from faithful_ops.exporter.state import Patch
from faithful_ops.exporter.tracing import KeepSizesSymbolic
from faithful_ops.exporter.translation import Translator
from faithful_ops.passes import finish, optimize

Original = Callable[..., Any]

_OWN_PROMOTION = "faithful_ops.promotes"


def _translator(registry: Any) -> Translator | None:
    """The options travel with the registry, so that one export sees one set of them."""
    return getattr(registry, "faithful_ops", None)


def _from_torchlib(original: Original, *args: Any, **kwargs: Any) -> Any:
    registry = original(*args, **kwargs)
    if options := state.active():
        registry.faithful_ops = Translator(options, registry)
    return registry


def _capture(original: Original, *args: Any, **kwargs: Any) -> Any:
    if "fft" not in (state.active() or ()):
        return original(*args, **kwargs)
    with KeepSizesSymbolic():
        return original(*args, **kwargs)


def _decompose(original: Original, exported_program: torch.export.ExportedProgram, registry: Any) -> Any:
    translator = _translator(registry)
    if translator is None or not translator.options.families:
        return original(exported_program, registry)
    # Autograd has no part in inference, and fails on some complex views and on max_norm's in-place write.
    with torch.no_grad(), bag_results.with_true_shapes(exported_program, translator):
        program = original(exported_program, registry)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            kernel = translator.kernel_for(node)
            node.meta[_OWN_PROMOTION] = kernel is not None and kernel.promotes
    return program


def _promotion_rule(original: Original, node: torch.fx.Node, *args: Any, **kwargs: Any) -> Any:
    """The stock promotion would round a scalar to a half tensor's type before our kernel saw it."""
    return None if node.meta.pop(_OWN_PROMOTION, False) else original(node, *args, **kwargs)


def _dispatch(original: Original, node: torch.fx.Node, registry: Any) -> Any:
    translator = _translator(registry)
    return original(node, registry) if translator is None else translator.dispatch(node, original)


def _keep_output_casts(program: torch.export.ExportedProgram) -> None:
    """Type promotion casts a half-precision output back, but the signature still names the float32 value."""
    outputs = next(iter(reversed(program.graph.nodes))).args[0]
    for spec, node in zip(program.graph_signature.output_specs, outputs, strict=True):
        if isinstance(node, torch.fx.Node) and node.all_input_nodes:
            wide = node.all_input_nodes[0]
            if wide.name == spec.arg.name:
                wide.name, node.name = node.name, wide.name
    program.graph_module.recompile()


def _to_onnx_program(original: Original, exported_program: Any, *, registry: Any, **kwargs: Any) -> Any:
    translator = _translator(registry)
    if translator and translator.options.families:
        _keep_output_casts(exported_program)
    program = original(exported_program, registry=registry, **kwargs)
    if translator:
        options = translator.options
        finish(program.model, options.families)
        program.model.metadata_props.update(
            {
                "faithful_ops.version": __version__,
                "faithful_ops.families": ",".join(options.families),
                "faithful_ops.reference": options.reference,
                "faithful_ops.overridden": ",".join(sorted(translator.overridden)),
            }
        )
    return program


def _optimize(original: Original, program: Any) -> None:
    options = state.active()
    if options is None or not options.families:
        original(program)
        return
    if "optimizer" in options:
        optimize(program.model)
    else:
        original(program)
    finish(program.model, options.families)


def _legacy_export(original: Original, *args: Any, **kwargs: Any) -> Any:
    if state.active():
        warn_legacy_once()
    return original(*args, **kwargs)


@functools.cache
def warn_legacy_once() -> None:
    warnings.warn(
        "faithful_ops is registered, but its kernels are not in use: this export goes through the legacy "
        "TorchScript exporter. Pass dynamo=True to torch.onnx.export.",
        stacklevel=6,
    )


def _exporter(module: str) -> tuple[str]:
    return (f"torch.onnx._internal.exporter.{module}",)


PATCHES = (
    Patch(_exporter("_registration"), "ONNXRegistry.from_torchlib", _from_torchlib),
    Patch(_exporter("_capture_strategies"), "TorchExportNonStrictStrategy._capture", _capture),
    Patch(_exporter("_fx_passes"), "decompose_with_registry", _decompose, ("exported_program", "registry")),
    Patch(("torch.onnx._internal.fx.passes.type_promotion",), "get_type_promotion_rule", _promotion_rule, ("node",)),
    Patch(_exporter("_dispatching"), "dispatch", _dispatch, ("node", "registry")),
    Patch(_exporter("_core"), "_exported_program_to_onnx_program", _to_onnx_program, ("exported_program", "registry")),
    Patch(_exporter("_onnx_program"), "ONNXProgram.optimize", _optimize),
    Patch(("torch.onnx._internal.torchscript_exporter.utils", "torch.onnx.utils"), "_export", _legacy_export),
)
