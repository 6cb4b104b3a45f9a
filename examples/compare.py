"""Export four small models with the stock exporter and with faithful_ops, and compare both with PyTorch."""

import contextlib
import logging
import timeit
import warnings

import numpy as np
import onnxruntime
import torch
from torch import nn

import faithful_ops


class DLRM(nn.Module):
    """Dense features and four bags of sparse ones, joined by their pairwise dot products."""

    def __init__(self, tables: int = 4, rows: int = 20_000, dim: int = 32) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, dim, mode="sum") for _ in range(tables))
        self.bottom = nn.Sequential(nn.Linear(13, 64), nn.ReLU(), nn.Linear(64, dim), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(dim + (tables + 1) ** 2, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, dense: torch.Tensor, indices: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        x = self.bottom(dense)
        features = torch.stack([x, *(bag(indices[k], offsets[k]) for k, bag in enumerate(self.bags))], 1)
        return self.top(torch.cat([x, (features @ features.mT).flatten(1)], 1))


class LongConvolution(nn.Module):
    """A causal convolution as long as its input, as in S4 and Hyena."""

    def __init__(self, channels: int = 256, length: int = 1024) -> None:
        super().__init__()
        self.filter = nn.Parameter(torch.randn(channels, length) / length)
        self.skip = nn.Parameter(torch.randn(channels, 1))

    def forward(self, u: torch.Tensor) -> torch.Tensor:
        n = 2 * u.shape[-1]
        y = torch.fft.irfft(torch.fft.rfft(u, n) * torch.fft.rfft(self.filter, n), n)
        return y[..., : n // 2] + u * self.skip


class Residual(nn.Module):
    """A gated, scaled residual branch."""

    def __init__(self, dim: int = 256) -> None:
        super().__init__()
        self.linear = nn.Linear(dim, dim)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.add(x, self.linear(x).relu() * x * 0.1, alpha=0.25)


class Classifier(nn.Module):
    """Ordinary layers, which the stock exporter gets right: convolutions and pools, then a transformer."""

    def __init__(self, dim: int = 64) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            *(nn.Conv2d(3, dim, 3, padding=1), nn.BatchNorm2d(dim), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(dim, dim, 3, padding=1), nn.GroupNorm(8, dim), nn.SiLU(), nn.MaxPool2d(2)),
        )
        self.encoder = nn.TransformerEncoderLayer(dim, 4, 4 * dim, activation="gelu", batch_first=True)
        self.head = nn.Linear(dim, 10)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.stem(image).flatten(2).mT).mean(1))


def models() -> dict[str, tuple[nn.Module, tuple[torch.Tensor, ...]]]:
    torch.manual_seed(0)
    offsets = torch.randint(8192, (4, 1024)).sort().values
    offsets[:, 0] = 0
    return {
        "DLRM": (DLRM(), (torch.randn(1024, 13), torch.randint(20_000, (4, 8192)), offsets)),
        "long convolution": (LongConvolution(), (torch.randn(2, 256, 1024),)),
        "float16 residual": (Residual().half(), (torch.randn(512, 256).half(),)),
        "image classifier": (Classifier(), (torch.randn(4, 3, 64, 64),)),
    }


def error_and_latency(model: nn.Module, args: tuple[torch.Tensor, ...], faithful: bool) -> tuple[float, float]:
    with faithful_ops.register() if faithful else contextlib.nullcontext():
        program = torch.onnx.export(model.eval(), args, dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options, ["CPUExecutionProvider"])
    feeds = {spec.name: arg.numpy() for spec, arg in zip(session.get_inputs(), args, strict=True)}
    want = model(*args).detach().double().numpy()
    error = np.linalg.norm(session.run(None, feeds)[0] - want) / np.linalg.norm(want)
    return float(error), 1e3 * min(timeit.repeat(lambda: session.run(None, feeds), number=1, repeat=10))


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print(f"{'':18}{'error against PyTorch':>22}{'latency, ms':>22}")
    print(f"{'':18}{'stock':>11}{'faithful':>11}{'stock':>11}{'faithful':>11}{'speed-up':>11}")
    for name, (model, args) in models().items():
        (stock_error, stock_ms), (error, ms) = (error_and_latency(model, args, faithful) for faithful in (False, True))
        print(f"{name:18}{stock_error:11.1e}{error:11.1e}{stock_ms:11.2f}{ms:11.2f}{stock_ms / ms:10.1f}x", flush=True)


if __name__ == "__main__":
    main()
