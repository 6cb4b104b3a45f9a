"""Models with one known fault each. A comment marks the line that a report must name."""

import inspect
from pathlib import Path

import torch
from torch import nn


def line_of(marker):
    """The line of the calling file or of this one that ends in `# marker`, as "file.py:12"."""
    for path in (Path(inspect.stack()[1].filename), Path(__file__)):
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            if line.endswith(f"# {marker}"):
                return f"{path.name}:{number}"
    raise LookupError(marker)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x):
        return self.function(x)


class Spectrum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(400))

    def forward(self, x):
        z = torch.stft(x.flatten(1), 400, 160, window=self.window, return_complex=True)  # stft
        return torch.view_as_real(z).pow(2).sum(-1).add(1).log().mT[..., :32]


class Normalise(nn.Module):
    def forward(self, x):
        x = x * 1e-4
        power = x.pow(2).mean(-1, keepdim=True)
        power = power + 1e-8  # epsilon
        return x / power.sqrt()


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        x = x * 4096
        x = x * self.factor  # scalar
        return (x.float() / (4096 * self.factor)).half()


class Buried(nn.Module):
    def __init__(self, suspect):
        super().__init__()
        self.front = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.Tanh(), nn.Linear(64, 32), nn.Sigmoid())
        self.middle = nn.ModuleDict({"suspect": suspect})
        self.back = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 8))
        self.eval()

    def forward(self, x):
        return self.back(self.middle["suspect"](self.front(x) - 0.5))


def stft():
    return Buried(Spectrum()), (torch.randn(2, 50, 32),)


def epsilon():
    return Buried(Normalise()), (torch.randn(2, 50, 32),)


def tiny_scalar():
    """float16 holds 1e-7 with one digit."""
    return Buried(Scale(1e-7)).half(), (torch.randn(2, 50, 32).half(),)


def ordinary_scalar():
    """The error is under one float16 rounding, so the outputs alone cannot show it."""
    return Buried(Scale(0.1)).half(), (torch.randn(2, 50, 32).half(),)


@torch.library.custom_op("faithful_ops_tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@torch.library.custom_op("faithful_ops_tests::riddle", mutates_args=())
def riddle(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x + 1, x - 1


mystery.register_fake(torch.empty_like)
riddle.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))


class Inner(nn.Module):
    def forward(self, x):
        return mystery(x)  # mystery


class Blocked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Inner(), Inner()])
        self.eval()

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        x = torch.stack([row.reshape(4, 4) for row in x])  # fixed
        x = torch.mul(*riddle(x))  # riddle
        return x.to(torch.uint16).tril()  # no kernel


def blocked():
    return {"model": Blocked(), "args": (torch.randn(3, 16),), "dynamic_shapes": ({0: torch.export.Dim("batch")},)}


class Echo(nn.Module):
    """It keeps the end of its input and a running level. Its count of calls reaches no result."""

    def __init__(self, inner=torch.tanh):
        super().__init__()
        self.inner, self.mix = inner, nn.Linear(4, 4)
        self.tail, self.level = nn.Buffer(torch.zeros(2)), nn.Buffer(torch.zeros(1, 1, 4))
        self.calls = nn.Buffer(torch.tensor(0))
        self.eval()

    def forward(self, x):
        y = torch.cat([self.tail, x])
        self.tail.copy_(y[-2:])
        self.level.copy_(self.inner(self.mix(self.level)).detach() + x.mean())
        self.calls += 1
        return y[2:] + y[:-2] + self.level.sum()


def echo():
    return Echo(), (torch.randn(6),)


def untraceable(x):
    return {1.5: -x}.get(x.sum().item(), x)  # a key from data
