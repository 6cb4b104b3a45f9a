"""Running an ONNX model on torch tensors."""

import ctypes
import functools
import importlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch

from faithful_ops.diagnose.calls import as_real, file_inputs

try:
    import onnxruntime as ort
except ImportError as error:
    raise ImportError(
        "Running a model needs ONNX Runtime. Install onnxruntime or onnxruntime-gpu, "
        "which faithful_ops's [cpu] and [gpu] extras do."
    ) from error

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"
OPENVINO = "OpenVINO"
"""OpenVINO's own runtime on its CPU device, and not ONNX Runtime's provider of that name."""

PROVIDER_OF_TARGET = {"cpu": CPU, "cuda": CUDA, "webgpu": WEBGPU, "openvino": OPENVINO}
FULL_PRECISION = {
    CUDA: {"use_tf32": "0"},  # TF32 keeps 11 bits of each float32 factor.
    OPENVINO: {"INFERENCE_PRECISION_HINT": "f32"},  # It picks bfloat16 or float16 if the processor has them.
}
"""The providers whose default settings compute float32 in less, and the settings that stop that."""


def provider_name(name: str) -> str:
    """A target's name stands for the provider that runs it."""
    return PROVIDER_OF_TARGET.get(name.lower(), name)


def require(provider: str) -> None:
    """Raise unless the provider starts, so that a later error is about the model."""
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
    Runner(onnx.parser.parse_model(text), provider, threads=1)


def _to_runtime(tensor: torch.Tensor) -> Any:
    tensor = as_real(tensor).contiguous()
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


def _optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RuntimeError(f"{module} is missing; install faithful_ops's [{extra}] extra.") from error


@functools.cache
def _webgpu_devices() -> list[Any]:
    """A plug-in can be registered only once in a process."""
    ort.register_execution_provider_library("webgpu", _optional("onnxruntime_ep_webgpu", "webgpu").get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == WEBGPU]


def _session(source: bytes | str, options: Any, provider: str, settings: dict[str, str]) -> Any:
    if provider == WEBGPU:
        if not (devices := _webgpu_devices()):
            raise RuntimeError("WebGPU found no device. docs/contributing.md shows how to run it without a GPU.")
        options.add_provider_for_devices(devices[:1], settings)
        session = ort.InferenceSession(source, options, enable_fallback=False)
    elif provider in ort.get_available_providers():
        session = ort.InferenceSession(source, options, [(provider, settings)], enable_fallback=False)
    else:
        raise RuntimeError(f"{provider} is missing; this ONNX Runtime has {', '.join(ort.get_available_providers())}.")
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} is installed but did not start; check its libraries and the device.")
    return session


class _OpenVino:
    def __init__(self, source: bytes | str, threads: int, settings: dict[str, str]) -> None:
        self._openvino = _optional("openvino", "openvino")
        core = self._openvino.Core()
        model = core.read_model(source)
        # A stream of one thread drops a run's errors. With no stream, the run is in the caller's thread.
        is_alone = (threads or os.cpu_count()) == 1
        threading = {"NUM_STREAMS": 0} if is_alone else {"INFERENCE_NUM_THREADS": threads}
        self._compiled = core.compile_model(model, "CPU", {**settings, **threading})
        # It drops an input that nothing reads, so the others are fed by name.
        proto = (
            onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source, load_external_data=False)
        )
        self._names = [value.name for value in file_inputs(proto.graph)]

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        library, request = self._openvino, self._compiled.create_infer_request()
        given = dict(zip(self._names, (as_real(x).contiguous() for x in inputs), strict=True))
        for position, port in enumerate(self._compiled.inputs):
            # An input that is also an output has both names, or only the output's.
            tensor = given[next(iter(port.get_names() & given.keys()), self._names[position])]
            fed = library.Tensor(port.get_element_type(), list(tensor.shape))
            # NumPy has no bfloat16, and OpenVINO's arrays show its bits as float16.
            np.copyto(
                fed.data, (tensor.view(torch.float16) if tensor.dtype == torch.bfloat16 else tensor).numpy(), "no"
            )
            request.set_tensor(port, fed)
        request.infer()
        results = [(torch.from_numpy(x.data.copy()), x.element_type) for x in request.output_tensors]
        return [x.view(torch.bfloat16) if dtype == library.Type.bf16 else x for x, dtype in results]


class Runner:
    """A loaded model. A complex input goes in as pairs, and a complex output comes back as pairs.

    float32 is computed in full, unless `default_settings` asks for what the provider does when it is told nothing.
    OpenVINO takes no `optimize`, `arena` or `config`, and has no `session`.
    """

    def __init__(
        self,
        model: onnx.ModelProto | str | os.PathLike[str],
        provider: str = CPU,
        *,
        optimize: bool = True,
        threads: int = 0,
        arena: bool = True,
        config: dict[str, str] | None = None,
        default_settings: bool = False,
    ) -> None:
        provider = provider_name(provider)
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else os.fspath(model)
        settings = {} if default_settings else FULL_PRECISION.get(provider, {})
        self._openvino = _OpenVino(source, threads, settings) if provider == OPENVINO else None
        if self._openvino:
            return
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        options.enable_cpu_mem_arena = arena
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        for key, value in (config or {}).items():
            options.add_session_config_entry(key, value)
        self.session = _session(source, options, provider, settings)

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if self._openvino:
            return self._openvino(inputs)
        names = [spec.name for spec in self.session.get_inputs()]
        feeds = dict(zip(names, map(_to_runtime, inputs), strict=True))
        return [_from_runtime(value) for value in self.session.run_with_ort_values(None, feeds)]
