"""Export a voice detector that takes audio chunk by chunk, and carry its state from one run to the next."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

import faithful_ops

FRAME, HOP = 256, 64


class Detector(nn.Module):
    """Gives one score for each hop. A chunk may have any whole number of hops."""

    def __init__(self) -> None:
        super().__init__()
        self.window = nn.Buffer(torch.hann_window(FRAME))
        self.gru, self.score = nn.GRU(FRAME // 2 + 1, 32), nn.Linear(32, 1)
        # forward writes these two, so the file takes them as inputs and gives their next values as outputs.
        self.overlap, self.hidden = nn.Buffer(torch.zeros(FRAME - HOP)), nn.Buffer(torch.zeros(1, 1, 32))

    def forward(self, chunk: torch.Tensor) -> torch.Tensor:
        audio = torch.cat([self.overlap, chunk])
        self.overlap.copy_(audio[HOP - FRAME :])
        spectrum = torch.stft(audio, FRAME, HOP, window=self.window, center=False, return_complex=True)
        features, hidden = self.gru(spectrum.abs().log1p().T[:, None], self.hidden)
        self.hidden.copy_(hidden.detach())
        return self.score(features).sigmoid().flatten()


def stream(path: Path, chunks: list[np.ndarray]) -> np.ndarray:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    state, scores = faithful_ops.initial_state(path), []
    for chunk in chunks:
        score, *values = session.run(None, {"chunk": chunk, **state})
        state = dict(zip(state, values, strict=True))
        scores.append(score)
    return np.concatenate(scores)


def export_and_try(model: nn.Module, path: Path) -> float:
    """The largest difference between the file on chunks of several lengths and PyTorch on the whole signal."""
    any_length = ({0: torch.export.Dim.DYNAMIC},)
    faithful_ops.export(model.eval(), (torch.randn(4 * HOP),), path, dynamic_shapes=any_length, verbose=False)
    chunks = [torch.randn(hops * HOP) for hops in (4, 1, 7, 2, 16)]
    got = stream(path, [chunk.numpy() for chunk in chunks])
    return (torch.from_numpy(got) - model(torch.cat(chunks))).abs().max().item()


if __name__ == "__main__":
    path = Path(sys.argv[1] if len(sys.argv) > 1 else ".") / "detector.onnx"
    print(f"{path}: largest difference from PyTorch {export_and_try(Detector(), path):.1e}")
