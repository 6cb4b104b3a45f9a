"""Where faithful_ops enters torch's exporter, in the order that an export passes through."""

import contextvars
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch

from faithful_ops._version import __version__
from faithful_ops.frontend import private, state
from faithful_ops.frontend.forms import TraceableForms
from faithful_ops.frontend.guards.assumptions import noting
from faithful_ops.frontend.guards.watching import Watch
from faithful_ops.frontend.lowering import bag_results
from faithful_ops.frontend.lowering.borders import keep_output_casts, store_weights_as_pairs
from faithful_ops.frontend.lowering.choosing import keep_ours_whole
from faithful_ops.frontend.lowering.error_checks import keeping_checks
from faithful_ops.frontend.lowering.recorder import ORIGIN
from faithful_ops.frontend.lowering.rewriting import apply_decompositions
from faithful_ops.frontend.lowering.write_backs import write_back_exactly
from faithful_ops.frontend.options import Options
from faithful_ops.frontend.patching import Patch
from faithful_ops.frontend.target_limits import Traced
from faithful_ops.frontend.translation import Translator
from faithful_ops.onnx.context import holding, using
from faithful_ops.onnx.graph import onnx_type
from faithful_ops.ops.recurrent.packing import packed_batches
from faithful_ops.ops.recurrent.tracing import fresh_dispatch, steady_weights
from faithful_ops.passes import Stage, run_passes

Original = Callable[..., Any]

_TORCHLIB_OPSET = 18
# torch calls some of the hooks with nothing that leads to the export. These carry what they need to know.
_preparing: contextvars.ContextVar[Translator | None] = contextvars.ContextVar("preparing", default=None)
_watch: contextvars.ContextVar[Watch | None] = contextvars.ContextVar("watch", default=None)
_will_optimize = contextvars.ContextVar("will_optimize", default=False)


def _translator(registry: Any) -> Translator | None:
    """The options travel with the registry, so that one export sees one set of them."""
    return getattr(registry, "faithful_ops", None)


def _export(original: Original, *args: Any, **kwargs: Any) -> Any:
    watch = (
        Watch(kwargs.get("dynamic_shapes"), kwargs.get("dynamic_axes")) if "guards" in (state.active() or ()) else None
    )
    with holding(_will_optimize, bool(kwargs.get("optimize"))), holding(_watch, watch):
        return original(*args, **kwargs)


def _export_program(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Guards are written last, when the inputs have their final names."""
    if (watch := _watch.get()) is None or (options := state.active()) is None:
        return original(model, *args, **kwargs)
    watch.model = model
    with noting(watch.notes):
        program = original(model, *args, **kwargs)
    with using(options.context):
        watch.write(program.model)
    return program


def _from_torchlib(original: Original, *args: Any, **kwargs: Any) -> Any:
    options = state.active()
    if options and kwargs.get("opset_version", _TORCHLIB_OPSET) < _TORCHLIB_OPSET:
        # torch 2.8 would have no translations at all. Later versions also translate at 18, and then convert.
        kwargs["opset_version"] = _TORCHLIB_OPSET
    registry = original(*args, **kwargs)
    if options:
        registry.faithful_ops = Translator(options, registry)
    return registry


def _capture(original: Original, strategy: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if (options := state.active()) is None:
        return original(strategy, model, *args, **kwargs)
    if not options.families:
        with fresh_dispatch():
            return original(strategy, model, *args, **kwargs)
    with fresh_dispatch(), steady_weights(model), TraceableForms(options), packed_batches(options):
        return original(strategy, model, *args, **kwargs)


def _traced_unique(original: Original, *args: Any, **kwargs: Any) -> Any:
    """torch 2.7 and 2.8 trace the inverse and the counts in the items' type, to which a half type would round them."""
    items, *places = original(*args, **kwargs)
    if "arguments" in (state.active() or ()):
        places = [x if x.dtype == torch.int64 else x.new_empty(x.shape, dtype=torch.int64) for x in places]
    return items, *places


def _number_type(original: Original, dtype: torch.dtype) -> Any:
    """Beside a complex tensor, torch calls complex() on a symbolic size, which fixes it. `z.mean(-1)` does this."""
    convert = original(dtype)
    if not dtype.is_complex or "complex" not in (state.active() or ()):
        return convert
    return lambda x: torch.sym_float(x) if isinstance(x, torch.SymInt | torch.SymFloat) else convert(x)


def _prepare(original: Original, exported_program: Any, *, registry: Any) -> Any:
    if translator := _translator(registry):
        translator.traced = Traced(exported_program, translator.context.target)
    with holding(_preparing, translator):
        return original(exported_program, registry=registry)


def _decomposition_table(original: Original, *args: Any, **kwargs: Any) -> Any:
    table, translator = original(*args, **kwargs), _preparing.get()
    return keep_ours_whole(table, translator) if translator else table


def _decompose(original: Original, exported_program: torch.export.ExportedProgram, registry: Any) -> Any:
    translator = _translator(registry)
    if translator is None or not translator.options.families:
        return original(exported_program, registry)
    # Autograd has no part in inference, and fails on some complex views and on max_norm's in-place write.
    with torch.no_grad(), keeping_checks(), bag_results.with_true_shapes(exported_program, translator):
        program = original(exported_program, registry)
        if "arguments" in translator.options:
            write_back_exactly(program)
        apply_decompositions(program, translator)
    return program


def _promotion_rule(original: Original, *args: Any, **kwargs: Any) -> Any:
    """The stock promotion would round a scalar to a half tensor's type before our kernel saw it."""
    node = next(arg for arg in args if isinstance(arg, torch.fx.Node))  # In torch 2.7 it is not the first.
    translator = _preparing.get()
    return None if translator and translator.skips_promotion(node) else original(*args, **kwargs)


def _dispatch(original: Original, node: torch.fx.Node, registry: Any) -> Any:
    translator = _translator(registry)
    if translator is None:
        return original(node, registry)
    function, message = translator.dispatch(node, original)
    if function is None and "complex" in translator.options and isinstance(node.target, private.HigherOrderOperator):
        # Control flow only hands its operands on, and a pair is a tensor like any other.
        function = next((entry.onnx_function for entry in registry.get_decomps(node.target)), None)
    return function, message


def _set_shape_type(original: Original, value: Any, meta_val: Any, complex_to_float: bool) -> None:
    """torch records the pair's axis only if the value has no type yet, and it does not know complex32."""
    options = state.active()
    is_pair = complex_to_float and isinstance(meta_val, torch.Tensor) and meta_val.is_complex()
    if is_pair and options and options.families and value.dtype in (None, onnx_type(meta_val.dtype)):
        original(value, meta_val.new_empty((*meta_val.shape, 2), dtype=meta_val.dtype.to_real()), complex_to_float)
    else:
        original(value, meta_val, complex_to_float)
    if watch := _watch.get():
        watch.mend_shape(value, meta_val)


def _set_node_metadata(original: Original, fx_node: torch.fx.Node, ir_node: Any) -> None:
    """A decomposition's nodes name the op that the model called, which `sensitive_nodes` and `verify` look for."""
    original(fx_node, ir_node)
    if origin := fx_node.meta.get(ORIGIN):
        ir_node.metadata_props[ORIGIN] = origin


def _to_onnx_program(original: Original, exported_program: Any, *, registry: Any, **kwargs: Any) -> Any:
    translator = _translator(registry)
    if translator and translator.options.families:
        keep_output_casts(exported_program)
    if translator and (watch := _watch.get()):
        watch.settle(exported_program, translator.context.target)
    program = original(exported_program, registry=registry, **kwargs)
    if translator:
        options = translator.options
        if options.families:
            store_weights_as_pairs(program.model)
            run_passes(program.model, Stage.TRANSLATED, options.families, options.context)
            if translator.traced:
                translator.traced.hand_over(program.model)
            if not _will_optimize.get():
                run_passes(program.model, Stage.FINAL, options.families, options.context)
            # The program stays ours after the export is over, and after `unregister`.
            program.optimize = functools.partial(_optimize_with, options, program)
        program.model.metadata_props.update(
            {
                "faithful_ops.version": __version__,
                "faithful_ops.families": ",".join(options.families),
                "faithful_ops.reference": options.reference,
                "faithful_ops.target": options.target,
                "faithful_ops.overridden": ",".join(sorted({entry.op for _, entry in translator.applied})),
            }
        )
    return program


def _optimize_with(options: Options, program: Any) -> None:
    if "optimizer" not in options:
        inspect.unwrap(private.optimize)(program)
    for stage in (Stage.OPTIMIZE, Stage.FINAL):
        run_passes(program.model, stage, options.families, options.context)


def _optimize(original: Original, program: Any) -> None:
    """For a program that the stock exporter made before `register` was called."""
    if (options := state.active()) and options.families:
        _optimize_with(options, program)
    else:
        original(program)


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


PATCHES = (
    Patch("export_compat", _export, ("optimize",)),
    Patch("export_program", _export_program, ("model",)),
    Patch("from_torchlib", _from_torchlib),
    Patch("traced_unique", _traced_unique),
    Patch("capture", _capture, ("model",)),
    Patch("dtype_to_type_ctor", _number_type, ("dtype",)),
    Patch("prepare_program", _prepare, ("exported_program", "registry")),
    Patch("decomposition_table", _decomposition_table),
    Patch("decompose_with_registry", _decompose, ("exported_program", "registry")),
    Patch("promotion_rule", _promotion_rule, ("node",)),
    Patch("dispatch", _dispatch, ("node", "registry")),
    Patch("set_shape_type", _set_shape_type, ("value", "meta_val", "complex_to_float")),
    Patch("set_node_metadata", _set_node_metadata, ("fx_node", "ir_node")),
    Patch("to_onnx_program", _to_onnx_program, ("exported_program", "registry")),
    Patch("optimize", _optimize),
    Patch("legacy_export", _legacy_export),
)
