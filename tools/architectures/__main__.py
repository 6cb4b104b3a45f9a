"""Export whole models with and without faithful_ops, and store the verdicts. Exits with 1 if one of ours is wrong."""

import argparse
import contextlib
import logging
import sys
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import faithful_ops
from faithful_ops.diagnose.runtime import Runner
from tools.architectures import table
from tools.architectures.models import ARCHITECTURES, Built
from tools.quick_exports import make_exports_quick
from tools.sweep import results
from tools.sweep.report import write_page

TOLERANCE = 1e-3


class _Called(torch.nn.Module):
    def __init__(self, built: Built) -> None:
        super().__init__()
        self.model, self.call, self.training = built.model, built.call, False

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.model, *inputs)


def _agree(got: list[torch.Tensor], want: list[torch.Tensor]) -> bool:
    if [x.shape for x in got] != [x.shape for x in want]:
        return False
    return all((x.double() - y).norm() <= TOLERANCE * y.double().norm() for x, y in zip(got, want, strict=True))


def _last_line(error: BaseException) -> str:
    return _last_line(error.__cause__) if error.__cause__ else " ".join(f"{error!r}".split())[:400]


def judge(built: Built, stock: bool) -> str:
    model, (example, *_) = _Called(built), built.inputs
    with torch.no_grad():
        wanted = [tree_leaves(model(*inputs)) for inputs in built.inputs]
    free = tuple(
        {
            k: torch.export.Dim.AUTO
            for k in range(x.ndim)
            if any(other[i].shape[k] != x.shape[k] for other in built.inputs)
        }
        for i, x in enumerate(example)
    )
    verdict, done = table.MATCH, 0
    try:
        with contextlib.nullcontext() if stock else faithful_ops.register():
            program = torch.onnx.export(model, example, dynamic_shapes=(free,), dynamo=True, verbose=False)
        run = Runner(program.model_proto)
        for inputs, want in zip(built.inputs, wanted, strict=True):
            verdict = verdict if _agree(run(list(inputs)), want) else table.WRONG
            done += 1
    except Exception as error:
        print("  stock:" if stock else "  faithful:", _last_line(error))
        return verdict if verdict == table.WRONG else table.STOPS if done else table.REFUSED
    return verdict


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.architectures", description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="only the architectures whose name has one of these")
    chosen = [name for name in ARCHITECTURES if any(part in name for part in parser.parse_args().names)]
    logging.disable(logging.CRITICAL)
    with contextlib.suppress(ImportError):
        import torchvision  # noqa: F401  (The table of translations is kept, and must have its ops.)
    make_exports_quick()
    for name in chosen:
        torch.manual_seed(0)
        with torch.no_grad():
            built = ARCHITECTURES[name]()
        table.store(name, verdicts := [judge(built, stock) for stock in (True, False)])
        print(name, *verdicts, sep=" | ", flush=True)
    write_page(results.FOLDER)
    return int(any(table.load()[name][1] == table.WRONG for name in chosen))


if __name__ == "__main__":
    sys.exit(main())
