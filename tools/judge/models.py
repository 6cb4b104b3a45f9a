"""Small, varied, well-conditioned models with seeded weights. Each function returns a model and its arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, randn
from torch.nn import functional as F

Example = tuple[nn.Module, tuple[Tensor, ...]]
MODELS: dict[str, Callable[[], Example]] = {}


def _model(build: Callable[[], Example]) -> Callable[[], Example]:
    def seeded() -> Example:
        torch.manual_seed(0)
        model, args = build()
        with torch.no_grad():  # fresh norms do nothing, and a fault in them would not show
            for tensor in model.state_dict().values():
                if tensor.is_floating_point() and tensor.ndim == 1 and tensor.unique().numel() == 1:
                    tensor += 0.5 * torch.rand_like(tensor)
        return model.eval(), args

    MODELS[build.__name__] = seeded
    return seeded


class _Net(nn.Module):
    def __init__(self, **parts: Any) -> None:
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)


@_model
def perceptron() -> Example:
    layers = nn.Linear(24, 48), nn.GELU(), nn.LayerNorm(48), nn.Linear(48, 48), nn.SiLU(), nn.Linear(48, 10)
    return nn.Sequential(*layers, nn.LogSoftmax(-1)), (randn(10, 24),)


@_model
def residual_cnn() -> Example:
    class Net(_Net):
        def forward(self, x: Tensor) -> Tensor:
            x = F.max_pool2d(self.stem(x), 2)
            x = (x + self.block(x)).relu()
            x = x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()
            return self.head(x.mean((2, 3)))

    stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
    block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))
    return Net(stem=stem, block=block, gate=nn.Conv2d(8, 8, 1), head=nn.Linear(8, 5)), (randn(2, 3, 16, 16),)


@_model
def u_net() -> Example:
    class Net(_Net):
        def forward(self, x: Tensor) -> Tensor:
            skip = F.leaky_relu(self.down(x), 0.1)
            x = self.middle(F.avg_pool2d(skip, 2)).tanh()
            x = F.interpolate(x, scale_factor=2, mode="bilinear")
            return self.up(torch.cat([x, skip], 1)).sigmoid()

    middle = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8))
    return Net(down=nn.Conv2d(1, 8, 3, padding=1), middle=middle, up=nn.ConvTranspose2d(16, 2, 2)), (randn(1, 1, 8, 8),)


@_model
def encoder() -> Example:
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (randn(2, 16, 16),)


@_model
def decoder() -> Example:
    class Net(_Net):
        def forward(self, tokens: Tensor) -> Tensor:
            x = self.table(tokens)
            h = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)
            q, k, v = self.qkv(h).chunk(3, -1)
            angle = torch.arange(12)[:, None] * 0.5 ** torch.arange(16)
            q = q * angle.cos() + q.flip(-1) * angle.sin()
            scores = (q @ k.mT / 4).masked_fill(torch.ones(12, 12).triu(1).bool(), -torch.inf)
            x = x + scores.softmax(-1) @ v
            return self.head(F.silu(self.gate(x)) * x)

    net = Net(table=nn.Embedding(40, 16), qkv=nn.Linear(16, 48), gate=nn.Linear(16, 16), head=nn.Linear(16, 40))
    return net, (torch.randint(40, (2, 12)),)


@_model
def recurrent() -> Example:
    class Net(_Net):
        def forward(self, x: Tensor) -> Tensor:
            states = self.lstm(x)[0]
            return self.head((states * self.score(states).softmax(1)).sum(1))

    lstm = nn.LSTM(6, 8, batch_first=True, bidirectional=True)
    return Net(lstm=lstm, score=nn.Linear(16, 1), head=nn.Linear(16, 4)), (randn(3, 9, 6),)


@_model
def recommender() -> Example:
    class Net(_Net):
        def forward(self, dense: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
            features = torch.stack([self.bottom(dense).relu(), self.bag(indices, offsets)], 1)
            return self.top((features @ features.mT).flatten(1)).sigmoid()

    net = Net(bottom=nn.Linear(5, 8), bag=nn.EmbeddingBag(30, 8, mode="mean"), top=nn.Linear(4, 1))
    return net, (randn(4, 5), torch.randint(30, (14,)), torch.tensor([0, 3, 4, 9]))


@_model
def log_mel() -> Example:
    class Net(_Net):
        def forward(self, x: Tensor) -> Tensor:
            power = torch.stft(x, 200, 80, window=self.window, return_complex=True).abs() ** 2
            mel = (self.filters @ power).clamp(min=1e-10).log10()
            return self.conv((mel + 4) / 4)

    return Net(window=torch.hann_window(200), filters=torch.rand(12, 101), conv=nn.Conv1d(12, 6, 3)), (randn(2, 900),)


@_model
def spectral_layer() -> Example:
    class Net(_Net):
        def forward(self, x: Tensor) -> Tensor:
            mixed = torch.einsum("bim,iom->bom", torch.fft.rfft(x)[..., :6], self.weight)
            return F.gelu(torch.fft.irfft(mixed, n=24) + self.skip(x))

    return Net(weight=nn.Parameter(randn(4, 4, 6, dtype=torch.cfloat)), skip=nn.Conv1d(4, 4, 1)), (randn(2, 4, 24),)


@_model
def graph_network() -> Example:
    class Net(_Net):
        def forward(self, x: Tensor, edges: Tensor) -> Tensor:
            messages = self.message(x[edges[0]] - x[edges[1]]).tanh()
            x = x + torch.zeros_like(x).index_add(0, edges[1], messages)
            return F.normalize(self.update(x), dim=-1)

    return Net(message=nn.Linear(8, 8), update=nn.Linear(8, 8)), (randn(8, 8), torch.randint(8, (2, 24)))


@_model
def detector() -> Example:
    class Net(_Net):
        def forward(self, x: Tensor) -> tuple[Tensor, ...]:
            raw = self.conv(x).flatten(2).mT
            centre, size = raw[..., :2].sigmoid() * 8, raw[..., 2:4].exp()
            scores, best = raw[..., 4].sigmoid().topk(5)
            boxes = torch.cat([centre - size / 2, centre + size / 2], -1)
            return boxes.gather(1, best[..., None].expand(-1, -1, 4)), scores, best

    return Net(conv=nn.Conv2d(3, 5, 3)), (randn(2, 3, 8, 8),)


@_model
def density() -> Example:
    class Net(_Net):
        def forward(self, x: Tensor) -> Tensor:
            mean, raw, logits = self.head(F.elu(self.body(x))).chunk(3, -1)
            scale = F.softplus(raw) + 0.1
            terms = logits.log_softmax(-1) - 0.5 * ((x[:, :1] - mean) / scale) ** 2 - scale.log()
            return terms.logsumexp(-1).cumsum(0)

    return Net(body=nn.Linear(6, 16), head=nn.Linear(16, 18)), (randn(6, 6),)


@_model
def half_perceptron() -> Example:
    layers = nn.Linear(24, 48), nn.Tanh(), nn.LayerNorm(48), nn.Linear(48, 16), nn.Softmax(-1)
    return nn.Sequential(*layers).half(), (randn(16, 24).half(),)
