"""Save every row of the table of cases, so that a machine without torch can run it: python replay.py --provider cuda

Each row has a folder as `verify(save=)` writes one, in which its results are allowed the error that the row states.
"""

import argparse
import fnmatch
import logging
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import onnx
from torch.utils._pytree import tree_leaves

from faithful_ops.diagnose.files import BadFileError
from faithful_ops.diagnose.saved.folder import SCRIPT, Expected, Facts, SavedRun, write_folder, write_manifest
from tests.cases import CASES
from tests.harness import as_outputs, right_value
from tests.targets.cuda_model import has_models_products
from tests.targets.table import default_file, for_cuda_but_cpu_eager
from tools.arm64 import python_in
from tools.quick_exports import make_exports_quick

FILES = {"cpu": default_file, "cuda": for_cuda_but_cpu_eager}


def save_row(case, model, folder):
    def saved(number, args):
        rule, wanted = {"relative_l2": case.tol} if case.tol else {}, as_outputs(right_value(case, args))
        results = [Expected(spec.name, value, rule) for spec, value in zip(model.graph.output, wanted, strict=True)]
        return SavedRun(f"input {number}", as_outputs(tree_leaves(args)), results)

    # Only the model's own products may be rounded to TF32. The rest must hold however the provider is set.
    facts = Facts(case.name, default_settings=not has_models_products(model))
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, path := Path(scratch, "model.onnx"))
        write_folder(folder, path, [saved(*each) for each in enumerate((case.args, *case.more))], facts)


def save_table(folder, cases, target="cpu"):
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadFileError(f"Cannot save in {folder}: it must be a new folder, or an empty one.")
    names = [f"{number:03}-{re.sub(r'[^A-Za-z0-9]+', '-', case.name)[:80]}" for number, case in enumerate(cases)]
    for name, case in zip(names, cases, strict=True):
        save_row(case, FILES[target](case), folder / name)
    write_manifest(folder, {"folders": names})


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.commands.save_table", description=__doc__)
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("patterns", nargs="*", default=["*"], help="rows, by name: 'bag/*'")
    parser.add_argument("--target", choices=FILES, default="cpu", help="cpu gives the default file")
    parser.add_argument("--arm", type=Path, metavar="FOLDER", help="then replay it on the build from tools.arm64")
    given = parser.parse_args()
    if not (cases := [x for x in CASES if any(fnmatch.fnmatch(x.name, pattern) for pattern in given.patterns)]):
        parser.error("no row has such a name")
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    make_exports_quick()
    try:
        save_table(given.folder, cases, given.target)
    except BadFileError as error:
        parser.error(str(error))
    print(f"Saved {len(cases)} rows. Run them with: python {given.folder / SCRIPT} --provider cuda", flush=True)
    return subprocess.run([*python_in(given.arm), given.folder / SCRIPT]).returncode if given.arm else 0


if __name__ == "__main__":
    sys.exit(main())
