"""Every private name of torch and onnxscript that the package uses.

Write `private.tree_map(...)` at the point of use. A name is looked up only then, so one that has moved in a new
release gives a clear error about versions, and cannot break `import faithful_ops`.
"""

import contextlib
import functools
import importlib
from importlib.metadata import version
from typing import Any

TESTED = {"torch": "2.7, 2.8, 2.13 and 2.16", "onnxscript": "0.7.2"}

_EXPORTER = "torch.onnx._internal.exporter"
_PYTREE = "torch.utils._pytree"
_SIZE = "torch.fx.experimental.sym_node:SymNode"
_RULES = "onnxscript.rewriter.rules.common"

# Our name for each, and where it lives as "module:attribute". Of several places, the first that exists counts.
_FOR_EXPORT = {
    "tree_leaves": f"{_PYTREE}:tree_leaves",
    "tree_map": f"{_PYTREE}:tree_map",
    "tree_map_only": f"{_PYTREE}:tree_map_only",
    "OpOverload": "torch._ops:OpOverload",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "below_autograd": "torch:_C._AutoDispatchBelowADInplaceOrView",
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "traced_unique": "torch._subclasses.fake_impls:_unique",
    "never_dead": "torch.fx.node:_side_effectful_functions",
    "torch_decompositions": "torch._decomp:decomposition_table",
    "elementwise_dtypes": "torch._prims_common:elementwise_dtypes",
    "PromotionKind": "torch._prims_common:ELEMENTWISE_TYPE_PROMOTION_KIND",
    "dtype_to_type_ctor": "torch._prims_common:dtype_to_type_ctor",
    "ONNXRegistry": f"{_EXPORTER}._registration:ONNXRegistry",
    "from_torchlib": f"{_EXPORTER}._registration:ONNXRegistry.from_torchlib",
    "export_compat": f"{_EXPORTER}._compat:export_compat",
    "capture": f"{_EXPORTER}._capture_strategies:TorchExportNonStrictStrategy._capture",
    "prepare_program": f"{_EXPORTER}._core:_prepare_exported_program_for_export",
    "decomposition_table": f"{_EXPORTER}._decomp:create_onnx_friendly_decomposition_table",
    "decompose_with_registry": f"{_EXPORTER}._fx_passes:decompose_with_registry",
    "promotion_rule": "torch.onnx._internal.fx.passes.type_promotion:get_type_promotion_rule",
    "dispatch": f"{_EXPORTER}._dispatching:dispatch",
    "set_shape_type": f"{_EXPORTER}._core:_set_shape_type",
    "to_onnx_program": f"{_EXPORTER}._core:_exported_program_to_onnx_program",
    "optimize": f"{_EXPORTER}._onnx_program:ONNXProgram.optimize",
    "combine_args": "torch.export.dynamic_shapes:_combine_args",
    "map_over_shapes": "torch.export.dynamic_shapes:_tree_map_with_path",
    "export_program": f"{_EXPORTER}._core:export",
    "set_node_metadata": f"{_EXPORTER}._core:_set_node_metadata",
    "override_composites": "torch.export.exported_program:_override_composite_implicit_decomp",
    "uninteresting_files": "torch.fx.experimental.symbolic_shapes:uninteresting_files",
    "evaluate_size": f"{_SIZE}.evaluate",
    "expect_of_size": f"{_SIZE}.expect_true",
    **{f"size_{name}": f"{_SIZE}.{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "is_all_true": "torch:_is_all_true",
    "pack_padded": "torch:_pack_padded_sequence",
    "pad_packed": "torch:_pad_packed_sequence",
    "rnn_hidden_size": "torch.nn:RNNBase.get_expected_hidden_size",
    "lstm_cell_size": "torch.nn:LSTM.get_expected_cell_size",
    "legacy_export": "torch.onnx._internal.torchscript_exporter.utils:_export torch.onnx.utils:_export",
    "FoldConstantsPass": "onnxscript.optimizer._constant_folding:FoldConstantsPass",
    "fold_input_limit": "onnxscript.optimizer._constant_folding:DEFAULT_CONSTANT_FOLD_INPUT_SIZE_LIMIT",
    "fold_output_limit": "onnxscript.optimizer._constant_folding:DEFAULT_CONSTANT_FOLD_OUTPUT_SIZE_LIMIT",
    "ReshapeReshape": f"{_RULES}._basic_rules:ReshapeReshape",
    "SlicesSplit": f"{_RULES}._basic_rules:SlicesSplit",
    "MaterializeReshapeShape": f"{_RULES}._materialize_reshape_shape:MaterializeReshapeShape",
    "ScatterAllStatic": f"{_RULES}._redundant_scatter_nd:ScatterAllStatic",
}
# An export works without these, so `register` does not ask for them.
_FOR_DIAGNOSIS = {
    "keystr": f"{_PYTREE}:keystr",
    "tree_flatten_with_path": f"{_PYTREE}:tree_flatten_with_path",
    "tree_structure": f"{_PYTREE}:tree_structure",
    "tree_unflatten": f"{_PYTREE}:tree_unflatten",
    "draft_export": "torch.export._draft_export:draft_export",
    "forget_stacks": "torch.fx.experimental.symbolic_shapes:ShapeEnv.cleanup",
    "narrow_range": "torch.fx.experimental.symbolic_shapes:ShapeEnv._update_var_to_range",
    "run_capture_strategy": f"{_EXPORTER}._capture_strategies:CaptureStrategy.__call__",
    "translate_node": f"{_EXPORTER}._core:_handle_call_function_node_with_lowering",
    "DispatchError": f"{_EXPORTER}._errors:DispatchError",
    "SymbolicTensor": f"{_EXPORTER}._tensors:SymbolicTensor",
}
_PLACES = _FOR_EXPORT | _FOR_DIAGNOSIS


def moved(name: str) -> RuntimeError:
    """The error for a name that is gone, or whose signature has changed."""
    place = _PLACES[name].split()[0].replace(":", ".")
    package = place.partition(".")[0]
    return RuntimeError(
        f"faithful_ops cannot hook into {package} {version(package)}: {place} has moved or changed. "
        f"The tested versions of {package} are {TESTED[package]}. Install one of those, or upgrade faithful_ops."
    )


def locate(name: str) -> tuple[Any, str]:
    """The module or class that holds `name`, and its attribute there."""
    for place in _PLACES[name].split():
        module, _, path = place.partition(":")
        *owners, attribute = path.split(".")
        with contextlib.suppress(ImportError, AttributeError):
            owner = functools.reduce(getattr, owners, importlib.import_module(module))
            getattr(owner, attribute)
            return owner, attribute
    raise moved(name)


def require_all() -> None:
    """Raise now, and not in the middle of an export, if a name that exports need has moved."""
    for name in _FOR_EXPORT:
        locate(name)


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(*locate(name))
