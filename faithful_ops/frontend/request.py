"""The arguments of `torch.onnx.export` that are about the model before it is traced, or the file after it is made."""

import inspect
import io
import logging
import warnings
from typing import Any

import onnx
import torch
import torch.onnx.verification

from faithful_ops.frontend import private
from faithful_ops.onnx.state import state_in

_FOR_THE_EXPORTER = ("verbose", "report", "profile", "dump_exported_program", "artifacts_dir")


class Request:
    """One call of `torch.onnx.export`, read as torch reads it."""

    def __init__(self, model: Any, args: Any = (), f: Any = None, **settings: Any) -> None:
        bound = inspect.signature(torch.onnx.export).bind(model, args, f, **settings)
        bound.apply_defaults()
        self.settings = settings = bound.arguments
        args, kwargs = (args,) if isinstance(args, torch.Tensor) else args, settings["kwargs"]
        if isinstance(model, torch.nn.Module) and model.training:
            warnings.warn("The model is in training mode. Call model.eval() first, unless you mean it.", stacklevel=4)
        describes_itself = isinstance(model, getattr(torch.onnx, "ExportableModule", ()))
        if describes_itself and not args and not kwargs:
            args, kwargs = model.example_arguments()
            for name in ("input_names", "output_names", "dynamic_shapes"):
                settings[name] = getattr(model, name)() if settings[name] is None else settings[name]
        if not kwargs and args and isinstance(args[-1], dict):
            args, kwargs = args[:-1], args[-1]
        shapes, axes = settings["dynamic_shapes"], settings["dynamic_axes"]
        if shapes is None and axes is not None and not isinstance(model, torch.export.ExportedProgram):
            names = {"input_names": settings["input_names"], "output_names": set(settings["output_names"] or ())}
            shapes, args, kwargs = private.shapes_from_axes(model, args, kwargs, dynamic_axes=axes, **names)
        self.model, self.args, self.kwargs, self.named_shapes = model, args, kwargs or {}, shapes
        self.shapes, self._has_named_axes = private.dims_from_names(shapes)

    @classmethod
    def of_trace(cls, model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> "Request":
        """For `torch.export.export`, which takes a dict in last place as it is, and any mode without a word."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            request = cls(model, dynamic_shapes=dynamic_shapes, verbose=False)
        request.args, request.kwargs = args, kwargs or {}
        return request

    @property
    def for_the_exporter(self) -> dict[str, Any]:
        return {name: self.settings[name] for name in _FOR_THE_EXPORTER}

    def name_ports(self, result: "torch.onnx.ONNXProgram") -> None:
        """After the optimiser, which separates an output from an input or an output that is the same value."""
        private.rename_inputs(result.model, self.settings["input_names"] or ())
        private.rename_outputs(result.model, self.settings["output_names"] or ())

    def deliver(self, result: "torch.onnx.ONNXProgram") -> None:
        settings, f = self.settings, self.settings["f"]
        if self._has_named_axes:
            # torch wants one input for each of the model's own.
            inputs = result.model.graph.inputs
            state = [inputs.pop() for _ in state_in(result.model.metadata_props)]
            private.rename_axes(result, self.named_shapes)
            inputs.extend(reversed(state))
        if settings["verify"]:
            _log_differences(result)
        if isinstance(f, io.BytesIO):
            onnx.save(result.model_proto, f)
        elif f is not None:
            how = {name: settings[name] for name in ("keep_initializers_as_inputs", "external_data")}
            result.save(f, include_initializers=settings["export_params"], **how)


def _log_differences(result: "torch.onnx.ONNXProgram") -> None:
    """torch's `verify=True` only logs, and has these limits. `faithful_ops.verify` is the stricter judge."""
    log = logging.getLogger("torch.onnx")
    try:
        for output in torch.onnx.verification.verify_onnx_program(result):
            if output.max_abs_diff >= 5e-3 or output.max_rel_diff >= 0.1:
                log.warning("The output %s differs from PyTorch's by up to %g.", output.name, output.max_abs_diff)
    except Exception:
        log.exception("The exported model could not be verified.")
    result.release()
