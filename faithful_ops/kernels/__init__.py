"""ATen op -> ONNX graph, written with onnxscript. Importing a module enters its kernels in the catalogue."""

import importlib
import pkgutil
import sys
import types

from faithful_ops.kernels.catalogue import Kernel, catalogue

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)


class _CallablePackage(types.ModuleType):
    """`faithful_ops.kernels` names both this package and the function that lists the catalogue."""

    def __call__(self) -> tuple[Kernel, ...]:
        return catalogue()


sys.modules[__name__].__class__ = _CallablePackage
