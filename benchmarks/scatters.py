"""Adding rows to a table by index, as graph networks and mixtures of experts do.

python -m benchmarks.scatters
"""

import functools

import torch
from torch import Tensor, randn

from benchmarks.timing import Workload, best_times, export, load

ANY = torch.export.Dim.DYNAMIC
SIZES = ((100, 1000, 64), (10_000, 100_000, 64), (100_000, 1_000_000, 64), (50_000, 300_000, 3))


def index_add(table: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    return table.index_add(0, index, rows)


def scatter_add(table: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    return table.scatter_add(0, index[:, None].expand_as(rows), rows)


def _inputs(height: int, count: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    return randn(height, width), torch.randint(height, (count,)), randn(count, width)


def main() -> None:
    torch.set_num_threads(1)
    distinct = randn(4096, 1024), torch.randperm(4096)[:1024], randn(1024, 1024)
    jobs = [(index_add, _inputs(*sizes)) for sizes in SIZES] + [(index_add, distinct)]
    jobs += [(scatter_add, _inputs(*sizes)) for sizes in SIZES[:2]]
    print("| op | table | updates | eager ms | stock ms | faithful ms |\n" + "|---" * 6 + "|")
    for fn, args in jobs:
        files = [load(export(Workload(fn, args, ({0: ANY},) * 3), ours), args) for ours in (False, True)]
        times = " | ".join(f"{ms:.3g}" for ms in best_times([functools.partial(fn, *args), *files], rounds=3))
        (height, width), count = args[0].shape, f"{len(args[1]):,}" + ", all distinct" * (args is distinct)
        print(f"| `{fn.__name__}` | {height:,} x {width} | {count} | {times} |", flush=True)


if __name__ == "__main__":
    main()
