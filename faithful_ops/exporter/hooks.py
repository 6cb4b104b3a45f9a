"""Where faithful_ops enters torch's exporter, in the order that an export passes through."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from faithful_ops._version import __version__
from faithful_ops.exporter import bag_results, state
from faithful_ops.exporter.complex_pass import REFUSAL, keep_complex_whole, lower_complex
from faithful_ops.exporter.complex_tracing import TraceableCovariances
from faithful_ops.exporter.precision import onnx_type
from faithful_ops.exporter.state import Patch
from faithful_ops.exporter.tracing import KeepSizesSymbolic
from faithful_ops.exporter.translation import Translator
from faithful_ops.passes import finish, optimize

Original = Callable[..., Any]

_OWN_PROMOTION = "faithful_ops.promotes"
_TORCHLIB_OPSET = 18


def _translator(registry: Any) -> Translator | None:
    """The options travel with the registry, so that one export sees one set of them."""
    return getattr(registry, "faithful_ops", None)


def _from_torchlib(original: Original, *args: Any, **kwargs: Any) -> Any:
    options = state.active()
    if options and kwargs.get("opset_version", _TORCHLIB_OPSET) < _TORCHLIB_OPSET:
        # torch 2.8 would have no translations at all. Later versions also translate at 18, and then convert.
        kwargs["opset_version"] = _TORCHLIB_OPSET
    registry = original(*args, **kwargs)
    if options:
        registry.faithful_ops = Translator(options, registry)
    return registry


def _capture(original: Original, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as modes:
        for family, mode in (("fft", KeepSizesSymbolic), ("complex", TraceableCovariances)):
            if family in (state.active() or ()):
                modes.enter_context(mode())
        return original(*args, **kwargs)


def _number_type(original: Original, dtype: torch.dtype) -> Any:
    """Beside a complex tensor, torch calls complex() on a symbolic size, which fixes it. `z.mean(-1)` does this."""
    convert = original(dtype)
    if not dtype.is_complex or "complex" not in (state.active() or ()):
        return convert
    return lambda x: torch.sym_float(x) if isinstance(x, torch.SymInt | torch.SymFloat) else convert(x)


def _decomposition_table(original: Original, *args: Any, **kwargs: Any) -> Any:
    table, options = original(*args, **kwargs), state.active()
    return keep_complex_whole(table, options) if options else table


def _decompose(original: Original, exported_program: torch.export.ExportedProgram, registry: Any) -> Any:
    translator = _translator(registry)
    if translator is None or not translator.options.families:
        return original(exported_program, registry)
    # Autograd has no part in inference, and fails on some complex views and on max_norm's in-place write.
    with torch.no_grad(), bag_results.with_true_shapes(exported_program, translator):
        program = original(exported_program, registry)
        lower_complex(program, translator)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            kernel = translator.kernel_for(node)
            node.meta[_OWN_PROMOTION] = REFUSAL in node.meta or (kernel is not None and kernel.promotes)
    return program


def _promotion_rule(original: Original, *args: Any, **kwargs: Any) -> Any:
    """The stock promotion would round a scalar to a half tensor's type before our kernel saw it."""
    node = next(arg for arg in args if isinstance(arg, torch.fx.Node))  # In torch 2.7 it is not the first.
    return None if node.meta.pop(_OWN_PROMOTION, False) else original(*args, **kwargs)


def _dispatch(original: Original, node: torch.fx.Node, registry: Any) -> Any:
    translator = _translator(registry)
    if translator is None:
        return original(node, registry)
    if REFUSAL in node.meta:
        return None, node.meta[REFUSAL]
    function, message = translator.dispatch(node, original)
    if function is None and "complex" in translator.options and isinstance(node.target, torch._ops.HigherOrderOperator):
        # Control flow only hands its operands on, and a pair is a tensor like any other.
        function = next((entry.onnx_function for entry in registry.get_decomps(node.target)), None)
    return function, message


def _set_shape_type(original: Original, value: Any, meta_val: Any, complex_to_float: bool) -> None:
    """torch records the pair's axis only if the value has no type yet, and it does not know complex32."""
    options = state.active()
    is_pair = complex_to_float and isinstance(meta_val, torch.Tensor) and meta_val.is_complex()
    if is_pair and options and options.families and value.dtype in (None, onnx_type(meta_val.dtype)):
        meta_val = meta_val.new_empty((*meta_val.shape, 2), dtype=meta_val.dtype.to_real())
    original(value, meta_val, complex_to_float)


def _keep_output_casts(program: torch.export.ExportedProgram) -> None:
    """Type promotion casts a half-precision output back, but the signature still names the float32 value."""
    outputs = next(iter(reversed(program.graph.nodes))).args[0]
    for spec, node in zip(program.graph_signature.output_specs, outputs, strict=True):
        if isinstance(node, torch.fx.Node) and node.all_input_nodes:
            wide = node.all_input_nodes[0]
            if wide.name == spec.arg.name:
                wide.name, node.name = node.name, wide.name
    program.graph_module.recompile()


def _store_weights_as_pairs(model: ir.Model) -> None:
    """torch 2.7 leaves a complex weight complex."""
    for value in model.graph.initializers.values():
        tensor: Any = value.const_value
        if tensor is not None and tensor.dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
            value.const_value = type(tensor)(torch.view_as_real(tensor.raw), name=tensor.name)


def _to_onnx_program(original: Original, exported_program: Any, *, registry: Any, **kwargs: Any) -> Any:
    translator = _translator(registry)
    if translator and translator.options.families:
        _keep_output_casts(exported_program)
    program = original(exported_program, registry=registry, **kwargs)
    if translator:
        options = translator.options
        if options.families:
            _store_weights_as_pairs(program.model)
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
    Patch(("torch._prims_common",), "dtype_to_type_ctor", _number_type, ("dtype",)),
    Patch(_exporter("_decomp"), "create_onnx_friendly_decomposition_table", _decomposition_table),
    Patch(_exporter("_fx_passes"), "decompose_with_registry", _decompose, ("exported_program", "registry")),
    Patch(("torch.onnx._internal.fx.passes.type_promotion",), "get_type_promotion_rule", _promotion_rule, ("node",)),
    Patch(_exporter("_dispatching"), "dispatch", _dispatch, ("node", "registry")),
    Patch(_exporter("_core"), "_set_shape_type", _set_shape_type, ("value", "meta_val", "complex_to_float")),
    Patch(_exporter("_core"), "_exported_program_to_onnx_program", _to_onnx_program, ("exported_program", "registry")),
    Patch(_exporter("_onnx_program"), "ONNXProgram.optimize", _optimize),
    Patch(("torch.onnx._internal.torchscript_exporter.utils", "torch.onnx.utils"), "_export", _legacy_export),
)
