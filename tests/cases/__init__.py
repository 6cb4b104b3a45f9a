"""The table of parity cases: each module here has a list `CASES`."""

import importlib
import pkgutil

import torch

CASES = []
for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    torch.manual_seed(0)
    CASES += importlib.import_module(_module.name).CASES
