"""A function's exported file, as a function on tensors."""

import torch
from torch.utils._pytree import tree_leaves

from faithful_ops.diagnose.runtime import CPU, Runner
from tests.harness import export

AUTO = torch.export.Dim.AUTO


def as_file(fn, *example, free=(), **options):
    """`free` lists the axes of each argument that are dynamic. Complex results come back complex."""
    dynamic = tuple(dict.fromkeys(free, AUTO) for _ in example) if free else None
    runner = Runner(export(fn, example, dynamic, **options), CPU, threads=1)
    kinds = [x.is_complex() for x in tree_leaves(fn(*example))]

    def run(*args):
        pairs = zip(runner(list(args)), kinds, strict=True)
        return [torch.complex(*x.unbind(-1)) if is_complex else x for x, is_complex in pairs]

    return run
