"""ONNX Runtime's ARM64 build, emulated. FAITHFUL_OPS_ARM names the folder into which `tools.arm64` has put it."""

import functools
import os
import random
from pathlib import Path

from tests.harness import absent
from tests.targets.remote import Remote
from tools.arm64 import python_in

FOLDER, SHARE = "FAITHFUL_OPS_ARM", "FAITHFUL_OPS_ARM_SHARE"


def is_chosen(case):
    """A seeded fifth of the rows, and those of float16 layers, where this build differs most."""
    is_half_layer = case.name.startswith("half/torch.float16")
    return is_half_layer or random.Random(case.name).random() < float(os.environ.get(SHARE, 0.2))


@functools.cache
def _remote(folder):
    return Remote(python_in(Path(folder)), "onnxruntime")


def _folder():
    return os.environ.get(FOLDER) or absent("arm", f"{FOLDER} does not name a folder with the ARM64 build")


def version():
    (package,) = Path(_folder()).glob("python/lib/python3.??/site-packages/onnxruntime-*.dist-info")
    return package.stem.partition("-")[2]


def runner(model):
    return _remote(_folder()).runner(model)
