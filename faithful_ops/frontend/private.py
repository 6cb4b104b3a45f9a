"""Every private name of torch that the package uses, and every function of torch that it patches, with the reasons.

Write `private.tree_map(...)` at the point of use, since a name is looked up only then.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch

from faithful_ops.onnx.private import NAMES as ONNXSCRIPT_NAMES
from faithful_ops.onnx.private import Names

_EXPORTER = "torch.onnx._internal.exporter"
_PYTREE = "torch.utils._pytree"
_SHAPES = "torch.fx.experimental.symbolic_shapes"
_SIZE = "torch.fx.experimental.sym_node:SymNode"

PATCHED_IN_CAPTURE = {
    # torch's own record of what it assumed about sizes does not say who asked,
    "evaluate_size": f"{_SIZE}.evaluate",
    "expect_of_size": f"{_SIZE}.expect_true",
    # and lacks each comparison that it can answer from a declared range, such as `n == 0`.
    **{f"size_{name}": f"{_SIZE}.{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    # Beside a complex tensor, it fixes a symbolic size by calling complex() on it.
    "dtype_to_type_ctor": "torch._prims_common:dtype_to_type_ctor",
    # It changes hundreds of ops before its `try`, so an exception there would spoil every later export.
    "override_composites": "torch.export.exported_program:_override_composite_implicit_decomp",
    # It overlooks `n / m` of two sizes, and the pass that writes torch's own assertions then fails.
    "cannot_be_written": f"{_SHAPES}:_has_uninterpretable_sympy_function",
    # Some models unroll a long loop if this says yes, in place of an op that we translate.
    "is_exporting": "torch:compiler.is_exporting",
    # Only for a model whose export would skip a shortcut that changes its results.
    "is_compiling": "torch:compiler.is_compiling",
    # These two only for a model that calls them.
    # `torch.masked` stretches a mask only if the shapes differ, so a trace would fix them as equal.
    "mask_of_input": "torch.masked._ops:_input_mask",
    # Behind `layer.to(dtype)`. It swaps a fake parameter for the converted one, which the trace forbids.
    "convert_module": "torch.nn.modules.module:Module._apply",
    # Only on torch 2.7 and 2.8, which give the counts of `unique` the items' type.
    "traced_unique": "torch._subclasses.fake_impls:_unique",
}
PATCHED_IF_IMPORTED = {
    # Also in capture. Each of these is a Python loop over samples, classes or detections.
    "filter_samples": "torchaudio.functional.filtering:_lfilter_core_loop",
    "batched_nms": "torchvision.ops.boxes:batched_nms",
    "nms_of_many": "torchvision.ops.boxes:_batched_nms_vanilla",  # for code that imported `batched_nms` by name
    "paste_masks": "torchvision.models.detection.transform:paste_masks_in_image",
    "find_keypoints": "torchvision.models.detection.roi_heads:heatmaps_to_keypoints",
}
PATCHED_BY_REGISTER = {
    # Every public entry to the dynamo exporter calls it, also one that was imported by name before `register`.
    "export_compat": f"{_EXPORTER}._compat:export_compat",
    # And this is behind `torch.export.export`, by which other tools trace a model before they hand it over.
    "trace_program": "torch.export._trace:_export",
    # The user of the legacy exporter must learn that our kernels are not in use.
    "legacy_export": "torch.onnx._internal.torchscript_exporter.utils:_export torch.onnx.utils:_export",
}
PATCHED_BY_CHECK = {
    # To name the line that limited a size, and the line of a failed assertion on sizes.
    "narrow_range": f"{_SHAPES}:ShapeEnv._update_var_to_range",
    "forget_stacks": f"{_SHAPES}:ShapeEnv.cleanup",
}
_USED = {
    # Walking nested arguments as torch.export does.
    **{
        name: f"{_PYTREE}:{name}"
        for name in ("tree_leaves", "tree_map", "tree_map_only", "tree_flatten", "tree_unflatten")
    },
    # Telling the kinds of ops apart, and running decompositions on fake tensors to record them.
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "below_autograd": "torch:_C._AutoDispatchBelowADInplaceOrView",
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "size_settings": "torch.fx.experimental._config:patch",
    "torch_decompositions": "torch._decomp:decomposition_table",
    "never_dead": "torch.fx.node:_side_effectful_functions",
    # Eager's rules of type promotion.
    "elementwise_dtypes": "torch._prims_common:elementwise_dtypes",
    "PromotionKind": "torch._prims_common:ELEMENTWISE_TYPE_PROMOTION_KIND",
    # Capture takes `torch.onnx.export`'s arguments, and traces as that does.
    "strategies": f"{_EXPORTER}._capture_strategies:CAPTURE_STRATEGIES",
    "shapes_from_axes": f"{_EXPORTER}._dynamic_shapes:from_dynamic_axes_to_dynamic_shapes",
    "dims_from_names": f"{_EXPORTER}._dynamic_shapes:convert_str_to_export_dim",
    "rename_inputs": f"{_EXPORTER}._ir_passes:rename_inputs",
    "rename_outputs": f"{_EXPORTER}._ir_passes:rename_outputs",
    "rename_axes": "torch.onnx:ONNXProgram._rename_dynamic_axes",
    "combine_args": "torch.export.dynamic_shapes:_combine_args",
    "map_over_shapes": "torch.export.dynamic_shapes:_tree_map_with_path",
    "uninteresting_files": f"{_SHAPES}:uninteresting_files",
    # The model's code runs again as it did while it was traced, or on tensors that have no values.
    "compiling": "torch._export.utils:_compiling_state_context",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "no_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "no_function_modes": "torch:_C.DisableTorchFunction",
    # Dynamo lists torch's functions once, on first use. It must find those, and not our patches.
    "dynamo_rules": "torch._dynamo.trace_rules:get_torch_obj_rule_map",
    "dynamo_answers": "torch._dynamo.variables.torch:tracing_state_functions",
    # Lowering decomposes and promotes as the exporter does, and falls back on its translations.
    "default_opset": "torch.onnx._constants:ONNX_DEFAULT_OPSET",
    "ONNXRegistry": f"{_EXPORTER}._registration:ONNXRegistry",
    "prepare_program": f"{_EXPORTER}._core:_prepare_exported_program_for_export",
    "dispatch": f"{_EXPORTER}._dispatching:dispatch",
    "set_node_metadata": f"{_EXPORTER}._core:_set_node_metadata",
    # Functions that torch's own layers call, and that have traced forms.
    "is_all_true": "torch:_is_all_true",
    "is_left_aligned": "torch:_nested_tensor_from_mask_left_aligned",
    "pack_padded": "torch:_pack_padded_sequence",
    "pad_packed": "torch:_pad_packed_sequence",
    "pad_sequence": "torch:_C._nn.pad_sequence",
    "sparse_product": "torch:_C._sparse._sparse_mm",
    "unchecked_indices": "torch:Tensor._indices",
    "unchecked_values": "torch:Tensor._values",
    # A model that takes gradients is traced below autograd, in the middle of torch.export's own trace.
    "transforms": "torch:_C._functorch.get_interpreter_stack",
    "without_pre_dispatch_mode": "torch.fx.experimental.proxy_tensor:_temp_remove_pre_dispatch_torch_function_mode",
    "excluding": "torch:_C._ExcludeDispatchKeyGuard",
    # `map` becomes `vmap` where that needs no loop.
    "vmap_loops": "torch:_C._functorch._is_vmap_fallback_enabled",
    "let_vmap_loop": "torch:_C._functorch._set_vmap_fallback_enabled",
}
_NOT_ALWAYS_NEEDED = {
    # What `torch.onnx.is_in_onnx_export` reads, from torch 2.8.
    "exporting": f"{_EXPORTER}._flags:set_onnx_exporting_flag",
    # A program that `torch.export.export` gives the user checks its guards, from torch 2.9.
    "ShapeGuard": "torch._guards:ShapeGuard",
    "guards_to_text": "torch.export.exported_program:_convert_guards_to_code",
    "FloorDiv": "torch.utils._sympy.functions:FloorDiv",
    # From torch 2.8, tracing replaces Python's `max` and `min`.
    "symbolic_max_and_min": "torch._export.non_strict_utils:_override_builtin_ops",
    # For `check` and `verify`.
    **{name: f"{_PYTREE}:{name}" for name in ("keystr", "tree_flatten_with_path", "tree_structure")},
    "draft_export": "torch.export._draft_export:draft_export",
    "SymbolicTensor": f"{_EXPORTER}._tensors:SymbolicTensor",
    "flat_inputs": "torch.export:ExportedProgram._graph_module_flat_inputs",
}
FAKE_LOGGER = "torch._subclasses.fake_tensor"
PATCHED = PATCHED_IN_CAPTURE | PATCHED_IF_IMPORTED | PATCHED_BY_REGISTER | PATCHED_BY_CHECK
NAMES = Names("torch", "2.7, 2.8, 2.13 and 2.16", PATCHED | _USED | _NOT_ALWAYS_NEEDED)


def require_all() -> None:
    """Raise now, and not in the middle of an export, if a name that exports need has moved."""
    for names, needed in ((NAMES, [*PATCHED_IN_CAPTURE, *_USED]), (ONNXSCRIPT_NAMES, ONNXSCRIPT_NAMES.places)):
        for name in needed:
            names.locate(name)


def __getattr__(name: str) -> Any:
    return NAMES.find(name)


def schema(op: Any) -> Any:
    return op._schema


def script_class(value: Any) -> str:
    """The name of the C++ class of a `torch.ScriptObject`, such as the packed weights of a quantised layer."""
    return str(value._type().name())


def convolve_as(layer: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """A convolution layer's result, with its own padding, for other weights."""
    return layer._conv_forward(x, weight, bias)


def own_weights(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The tables of its parameters and buffers. They take any tensor, which `setattr` does not."""
    return [module._parameters, module._buffers]


def is_composite(op: Any) -> bool:
    """Whether eager itself computes the op by calling others."""
    return bool(op._can_decompose())


def cached_kernels(op: Any) -> dict[Any, Callable[..., Any]]:
    return op._dispatch_cache


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def stop_caching(fake: Any) -> None:
    """Tracing keeps the result of each op on fake tensors."""
    if mode := getattr(fake, "fake_mode", None):
        mode.cache_enabled = False


def writes_to(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def first_formula(size_node: Any) -> Any:
    """A symbolic size as it was made. `expr` has each symbol replaced that torch has since equated or fixed."""
    return size_node._expr


def known_value(shape_env: Any, formula: Any) -> Any:
    """The formula's value if the sizes' ranges decide it, or None. It assumes nothing."""
    return shape_env._maybe_evaluate_static(formula)


def assumes_nothing(shape_env: Any) -> bool:
    return bool(shape_env._suppress_guards_tls())


def guards_as_text(program: torch.export.ExportedProgram) -> list[str]:
    return getattr(program, "_guards_code", [])


def add_guards(program: torch.export.ExportedProgram, shape_env: Any, formulas: list[Any]) -> None:
    """Record them as tracing would, but let nothing be concluded from them."""
    shape_env.guards += [NAMES.find("ShapeGuard")(formula, shape_env._get_sloc(), False) for formula in formulas]
    if hasattr(program, "_guards_code"):
        program._guards_code = NAMES.find("guards_to_text")(program.graph_module)


def copy_of(
    program: torch.export.ExportedProgram, kind: type[Any] = torch.export.ExportedProgram, /, **parts: Any
) -> Any:
    """A shallow copy with another `graph_module`, `constants` or the like. The constructor takes only ATen ops."""
    result = copy.copy(program)
    result.__class__ = kind
    vars(result).update({f"_{name}": part for name, part in parts.items()})
    return result
