"""Export Whisper's log-mel front end and an STFT denoiser, each for any batch and signal length."""

import sys
from pathlib import Path

import onnxruntime
import torch
from torch import nn

import faithful_ops


def mel_filters(bins: int = 201, mels: int = 80, rate: int = 16_000) -> torch.Tensor:
    """Triangles of equal area on Slaney's scale: linear below 1 kHz (mel 15), logarithmic above."""
    step = torch.tensor(6.4).log() / 27
    scale = torch.linspace(0, 15 + float(torch.tensor(rate / 2000).log() / step), mels + 2)
    edges = torch.where(scale < 15, scale * 200 / 3, 1000 * ((scale - 15) * step).exp())[:, None]
    hertz = torch.linspace(0, rate / 2, bins)
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    return torch.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre)).relu() * 2 / (high - low)


class LogMel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.window, self.filters = nn.Buffer(torch.hann_window(400)), nn.Buffer(mel_filters())

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        power = torch.stft(audio, 400, 160, window=self.window, return_complex=True)[..., :-1].abs() ** 2
        log = (self.filters @ power).clamp(min=1e-10).log10()
        return (torch.maximum(log, log.amax((1, 2), keepdim=True) - 8) + 4) / 4


class Denoiser(nn.Module):
    """Scales each bin by a mask that a small network reads off the magnitudes."""

    def __init__(self) -> None:
        super().__init__()
        self.window = nn.Buffer(torch.hann_window(512))
        self.mask = nn.Sequential(nn.Conv1d(257, 64, 3, padding=1), nn.ReLU(), nn.Conv1d(64, 257, 1), nn.Sigmoid())

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(audio, 512, 128, window=self.window, return_complex=True)
        cleaned = spectrum * self.mask(spectrum.abs().log1p())
        return torch.istft(cleaned, 512, 128, window=self.window, length=audio.shape[-1])


def export_and_try(model: nn.Module, path: Path) -> float:
    """The largest difference from PyTorch, on a signal of another size than the one exported with."""
    any_size = torch.export.Dim.DYNAMIC
    example, audio = torch.randn(2, 16_000), torch.randn(3, 23_456)
    faithful_ops.export(model.eval(), (example,), path, dynamic_shapes=({0: any_size, 1: any_size},), verbose=False)
    (got,) = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"audio": audio.numpy()})
    return (torch.from_numpy(got) - model(audio)).abs().max().item()


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
    for name, model in (("log_mel", LogMel()), ("denoiser", Denoiser())):
        path = folder / f"{name}.onnx"
        print(f"{path}: largest difference from PyTorch {export_and_try(model, path):.1e}")
