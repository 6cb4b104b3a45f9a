"""Quantised models beside their float originals, and the integer kernels that ONNX Runtime runs them with."""

import collections
import copy
import functools
import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
import torch.ao.quantization as quantization
from torch import Tensor, nn, randn
from torch.ao.quantization import quantize_fx

from benchmarks.timing import Workload, best_times, export, load
from tests.harness import as_outputs, nodes

PRODUCTS = ("QLinearConv", "QGemm", "MatMulIntegerToFloat", "QLinearMatMul", "Conv", "FusedConv", "Gemm", "MatMul")


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.second(torch.relu(self.first(x))))


def cnn() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), Block(64), nn.MaxPool2d(2), Block(64)).eval()


def mlp() -> nn.Module:
    return nn.Sequential(*(x for _ in range(3) for x in (nn.Linear(1024, 1024), nn.ReLU()))).eval()


def static(model: nn.Module, x: Tensor) -> nn.Module:
    prepared = quantize_fx.prepare_fx(model, quantization.get_default_qconfig_mapping(), (x,))
    prepared(x)
    return quantize_fx.convert_fx(prepared)


def trained(model: nn.Module, x: Tensor) -> nn.Module:
    prepared = quantize_fx.prepare_qat_fx(model.train(), quantization.get_default_qat_qconfig_mapping(), (x,))
    prepared(x)
    return prepared.apply(quantization.disable_observer).eval()


def dynamic(model: nn.Module, _: Tensor) -> nn.Module:
    return quantization.quantize_dynamic(model)


MODELS: dict[str, tuple[Any, tuple[int, ...], Any]] = {
    "CNN, static": (cnn, (8, 3, 32, 32), static),
    "CNN, fake quantisers": (cnn, (8, 3, 32, 32), trained),
    "MLP, static": (mlp, (64, 1024), static),
    "MLP, dynamic": (mlp, (64, 1024), dynamic),
    "LSTM, dynamic": (lambda: nn.Sequential(nn.LSTM(256, 512)).eval(), (32, 4, 256), dynamic),
}


def kernels_run(file: onnx.ModelProto) -> collections.Counter[str]:
    """The ops that are left once the runtime has optimised the file."""
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(Path(folder, "fused.onnx")), 3
        onnxruntime.InferenceSession(file.SerializeToString(), options, ["CPUExecutionProvider"])
        return collections.Counter(node.op_type for node in nodes(onnx.load(options.optimized_model_filepath).graph))


@torch.no_grad()
def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print("| model | products run as | size over float | eager ms | float file ms | file ms | relative error |")
    print("|---" * 7 + "|")
    for name, (make, shape, quantise) in MODELS.items():
        wide, x = make(), randn(shape)
        model = quantise(copy.deepcopy(wide), x)
        files = [export(Workload(each, (x,)), faithful=True) for each in (wide, model)]
        runs, want = [load(file, (x,)) for file in files], as_outputs(model(x))[0]
        error = (torch.from_numpy(runs[1]()) - want).norm() / want.norm()
        kernels = ", ".join(f"{count} {op}" for op, count in kernels_run(files[1]).items() if op in PRODUCTS)
        times = " | ".join(f"{ms:.3g}" for ms in best_times([functools.partial(model, x), *runs], 7))
        print(f"| {name} | {kernels} | {files[1].ByteSize() / files[0].ByteSize():.2f} | {times} | {error:.0e} |")


if __name__ == "__main__":
    main()
