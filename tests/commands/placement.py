"""Check, with no GPU, that ONNX Runtime's CUDA provider takes the data path of every kernel in every dtype.

This is a placement check: each graph is loaded, and none is run. It says nothing about values.
"""

import argparse
import dataclasses
import fnmatch
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnx
import torch
from torch.utils._pytree import tree_leaves

import faithful_ops
from tests.cases import CASES
from tests.harness import Case, exported, in_dtype, kernels_used
from tests.placement import Placer
from tests.targets.drafts import from_draft
from tests.targets.table import exported_for
from tools.quick_exports import make_exports_quick

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
Graph = tuple[Case, torch.dtype | None, str, onnx.ModelProto]


def _own_dtype(case: Case) -> torch.dtype | None:
    weights = case.fn.parameters() if isinstance(case.fn, torch.nn.Module) else ()
    types = (t.dtype.to_real() for t in (*tree_leaves(case.args), *weights))
    return next((dtype for dtype in types if dtype in DTYPES), None)


def _converted(case: Case, dtype: torch.dtype) -> tuple[Case, str, onnx.ModelProto] | None:
    """None if eager does not take this dtype, or the kernel refuses it. Only the file for CUDA computes in bfloat16."""
    target = "cuda" if dtype == torch.bfloat16 else "cpu"
    if (twin := in_dtype(case, dtype)) is None:
        return None
    twin = dataclasses.replace(twin, options=twin.options | {"target": target})
    try:
        return twin, target, exported(twin)
    except torch.onnx.OnnxExporterError as error:
        if "faithful_ops cannot export" not in str(error):
            raise
        return None


def own_graphs(cases: list[Case]) -> Iterator[Graph]:
    for case in cases:
        yield case, _own_dtype(case), "cpu", exported(case)
        yield case, _own_dtype(case), "cuda", exported_for(case, "cuda")


def converted_graphs(cases: list[Case], every_case: bool) -> Iterator[Graph]:
    """Each kernel in the dtypes that its rows lack. One that is given float32 for a half type has no other graph."""
    covered = {(case.kernel, _own_dtype(case)) for case in cases}
    takes_half = {kernel.function.__name__ for kernel in faithful_ops.kernels() if kernel.takes_half}
    for case in (case for case in cases if case.kernel and _own_dtype(case)):
        for dtype in DTYPES:
            is_new = (case.kernel, dtype) not in covered and (dtype.itemsize > 2 or case.kernel in takes_half)
            if (dtype != _own_dtype(case) if every_case else is_new) and (found := _converted(case, dtype)):
                twin, target, model = found
                covered.update((kernel, dtype) for kernel in (case.kernel, *kernels_used(model)))
                # A call that is left to the stock translation is not ours to place.
                if case.kernel in kernels_used(model):
                    yield case, dtype, target, model
                    if target == "cpu" and (for_cuda := from_draft(twin, "cuda")):
                        yield case, dtype, "cuda", for_cuda


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "wheel", type=Path, help="a folder made by `pip install --no-deps --target DIR onnxruntime-gpu`"
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="the names of the cases to check")
    parser.add_argument("--every-case", action="store_true", help="convert all of a kernel's cases, not one")
    parser.add_argument("--converted-only", action="store_true", help="leave out the rows that the suite places")
    parser.add_argument("--step", type=int, default=1, metavar="N", help="take only every Nth row, to save time")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    make_exports_quick()
    cases = [case for case in CASES if any(fnmatch.fnmatch(case.name, pattern) for pattern in arguments.patterns)]
    cases = cases[:: arguments.step]
    placer, passed, failed = Placer(arguments.wheel), 0, 0
    for graphs in (
        own_graphs([] if arguments.converted_only else cases),
        converted_graphs(cases, arguments.every_case),
    ):
        for case, dtype, target, model in graphs:
            if problem := placer.problem(case.name, model):
                print(f"{case.name} in {str(dtype).removeprefix('torch.')}, for {target}: {problem}", flush=True)
            passed, failed = passed + (not problem), failed + bool(problem)
    print(f"placement: {passed} passed, {failed} failed")
    return int(failed > 0 or not cases)


if __name__ == "__main__":
    sys.exit(main())
