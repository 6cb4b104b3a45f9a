"""Running an ONNX model on torch tensors."""

import ctypes
import os
from collections.abc import Sequence
from typing import Any

import onnx
import torch

try:
    import onnxruntime as ort
except ImportError as error:
    raise ImportError(
        "Running a model needs ONNX Runtime. Install onnxruntime or onnxruntime-gpu, "
        "which faithful_ops's [cpu] and [gpu] extras do."
    ) from error

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"


def provider_name(name: str) -> str:
    """ "cpu" and "cuda" stand for the full names."""
    return {"cpu": CPU, "cuda": CUDA}.get(name.lower(), name)


def require(provider: str) -> None:
    """Raise unless the provider starts, so that a later error is about the model."""
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
    Runner(onnx.parser.parse_model(text), provider, threads=1)


def _to_runtime(tensor: torch.Tensor) -> Any:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    tensor = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).contiguous()
    if tensor.dtype == torch.bfloat16:
        bits = tensor.view(torch.uint16).numpy()
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(tensor.numpy())


def _from_runtime(value: Any) -> torch.Tensor:
    if value.data_type() != "tensor(bfloat16)":
        return torch.from_numpy(value.numpy().copy())
    # NumPy has no bfloat16, so the bytes are copied.
    tensor = torch.empty(value.shape(), dtype=torch.bfloat16)
    if tensor.numel():
        ctypes.memmove(tensor.data_ptr(), value.data_ptr(), tensor.nbytes)
    return tensor


class Runner:
    """A loaded model. A complex input goes in as pairs, and a complex output comes back as pairs."""

    def __init__(
        self,
        model: onnx.ModelProto | str | os.PathLike[str],
        provider: str = CPU,
        *,
        optimize: bool = True,
        threads: int = 0,
        arena: bool = True,
        config: dict[str, str] | None = None,
    ) -> None:
        if provider not in ort.get_available_providers():
            raise RuntimeError(
                f"{provider} is missing; this ONNX Runtime has {', '.join(ort.get_available_providers())}."
            )
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        options.enable_cpu_mem_arena = arena
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        for key, value in (config or {}).items():
            options.add_session_config_entry(key, value)
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else os.fspath(model)
        # TF32 would keep 10 bits of each float32 factor.
        settings = {"use_tf32": "0"} if provider == CUDA else {}
        self.session = ort.InferenceSession(source, options, [(provider, settings)], enable_fallback=False)
        if provider not in self.session.get_providers():
            raise RuntimeError(f"{provider} is installed but did not start; check its libraries and the device.")

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        names = [spec.name for spec in self.session.get_inputs()]
        feeds = dict(zip(names, map(_to_runtime, inputs), strict=True))
        return [_from_runtime(value) for value in self.session.run_with_ort_values(None, feeds)]
