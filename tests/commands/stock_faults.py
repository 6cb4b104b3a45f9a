"""For each kernel, whether the installed stock exporter still has the fault that it mends.

Runs the kernel's parity cases without faithful_ops. A kernel whose cases all pass is a candidate to retire.
"""

import argparse
import fnmatch
import logging
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.metadata import version

import faithful_ops
from tests.cases import CASES
from tests.harness import check, export
from tools.quick_exports import make_exports_quick


def stock_fault(name: str) -> str | None:
    """What goes wrong when the stock exporter is given this case."""
    case = next(case for case in CASES if case.name == name)
    try:
        check(case, model=export(case.fn, case.args, case.dynamic, stock=True))
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        return " ".join(f"{type(cause).__name__}: {cause}".split())[:140]
    return None


def _quiet_worker() -> None:
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    make_exports_quick()


def _worker() -> ProcessPoolExecutor:
    """Some stock files crash the runtime, so they run in another process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _quiet_worker)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="kernels, by function name: 'aten_add', '*fft*'")
    patterns = parser.parse_args().patterns
    print(", ".join(f"{package} {version(package)}" for package in ("torch", "onnxscript", "onnx")))
    pool = _worker()
    for kernel in dict.fromkeys(entry.function.__name__ for entry in faithful_ops.kernels()):
        if not any(fnmatch.fnmatch(kernel, pattern) for pattern in patterns):
            continue
        verdict = "no fault in its cases"
        for case in (case for case in CASES if case.kernel == kernel):
            try:
                fault = pool.submit(stock_fault, case.name).result()
            except BrokenProcessPool:
                fault, pool = "the process crashed", _worker()
            if fault:
                verdict = f"STILL FAULTY  {case.name}: {fault}"
                break
        print(f"{kernel:34}{verdict}", flush=True)
    pool.shutdown()


if __name__ == "__main__":
    main()
