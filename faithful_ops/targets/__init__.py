"""What each runtime has and gets wrong, as data. A module here that defines a `Target` adds that target."""

import importlib
import pkgutil

from faithful_ops.onnx.target import Fault, Target
from faithful_ops.targets.cpu import CPU

DEFAULT = CPU
TARGETS = {
    value.name: value
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for value in vars(importlib.import_module(module.name)).values()
    if isinstance(value, Target)
}

__all__ = ["DEFAULT", "TARGETS", "Fault", "Target"]
