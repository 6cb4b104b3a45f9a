"""Export a DLRM whose 26 tables have four bits an item. The file keeps them so, and takes any number of samples."""

import copy
import sys
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn
from torch.ao.quantization import float_qparams_weight_only_qconfig_4bit, quantize_dynamic

import faithful_ops

TABLES, DENSE = 26, 13
Request = tuple[Tensor, list[Tensor], list[Tensor]]


class DLRM(nn.Module):
    """Dense features and a bag from each table, joined by their pairwise dot products."""

    def __init__(self, rows: int = 100_000, dim: int = 32, tables: int = TABLES) -> None:
        super().__init__()
        self.rows = rows
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, dim, mode="sum") for _ in range(tables))
        self.bottom = nn.Sequential(nn.Linear(DENSE, 64), nn.ReLU(), nn.Linear(64, dim), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(dim + (tables + 1) ** 2, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, dense: Tensor, indices: list[Tensor], offsets: list[Tensor]) -> Tensor:
        x = self.bottom(dense)
        features = torch.stack([x, *(bag(i, o) for bag, i, o in zip(self.bags, indices, offsets, strict=True))], 1)
        return self.top(torch.cat([x, (features @ features.mT).flatten(1)], 1))

    def request(self, samples: int) -> Request:
        """Random features. A bag has 1 to 15 indices."""
        lengths = torch.randint(1, 16, (len(self.bags), samples))
        indices = [torch.randint(self.rows, (int(total),)) for total in lengths.sum(1)]
        return torch.randn(samples, DENSE), indices, [own.cumsum(0) - own for own in lengths]


def with_four_bit_tables(model: DLRM) -> DLRM:
    return quantize_dynamic(copy.deepcopy(model).eval(), {nn.EmbeddingBag: float_qparams_weight_only_qconfig_4bit})


def export(model: DLRM, path: Path) -> None:
    free = {0: torch.export.Dim.DYNAMIC}
    each = [free] * len(model.bags)
    faithful_ops.export(model.eval(), model.request(4), path, dynamic_shapes=(free, each, each), verbose=False)


def export_and_try(model: DLRM, path: Path) -> float:
    """The file's relative error against PyTorch, on more samples than it was exported with."""
    export(model, path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    dense, indices, offsets = request = model.request(100)
    feeds = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), (dense, *indices, *offsets), strict=True)}
    want = model(*request).detach()
    return ((torch.from_numpy(session.run(None, feeds)[0]) - want).norm() / want.norm()).item()


if __name__ == "__main__":
    path = Path(sys.argv[1] if len(sys.argv) > 1 else ".") / "dlrm.onnx"
    print(f"{path}: relative error {export_and_try(with_four_bit_tables(DLRM()), path):.1e}")
