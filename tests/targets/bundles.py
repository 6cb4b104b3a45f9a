"""Many rows of the table as one model, since a small export is mostly fixed cost."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.harness import Case, export


class _Together(torch.nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.functions = [row.fn for row in rows]
        self.parts = torch.nn.ModuleList(fn for fn in self.functions if isinstance(fn, torch.nn.Module))

    def forward(self, *calls):
        return [fn(*args) for fn, args in zip(self.functions, calls, strict=True)]


@dataclass(frozen=True)
class Bundle:
    rows: tuple[Case, ...]

    def export(self, target):
        options = self.rows[0].options | {"target": target}
        dynamic = tuple(row.dynamic or tree_map(lambda _: None, row.args) for row in self.rows)
        return export(_Together(self.rows), [row.args for row in self.rows], dynamic, **options)

    def calls(self):
        """The arguments of each row, for each run. A row that has no further ones repeats its last."""
        own = [[row.args, *row.more] for row in self.rows]
        return [[calls[min(turn, len(calls) - 1)] for calls in own] for turn in range(max(map(len, own)))]

    def halves(self):
        middle = len(self.rows) // 2
        return Bundle(self.rows[:middle]), Bundle(self.rows[middle:])


def tensors_of(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def bundles(rows, most=12):
    """Rows go together if they have the same options."""
    groups = defaultdict(list)
    for row in rows:
        groups[repr(sorted(row.options.items()))].append(row)
    for group in map(iter, groups.values()):
        while part := tuple(itertools.islice(group, most)):
            yield Bundle(part)
