"""The asking side of `worker.py`."""

import pickle
import subprocess
import weakref

import numpy as np
import torch

from tests.harness import as_outputs
from tests.targets import worker


class Remote:
    """One process for many files, since an emulated interpreter takes seconds to start."""

    def __init__(self, python, runtime):
        self._command, self._process = [*python, worker.__file__, runtime], None

    def _ask(self, request):
        if self._process is None:
            self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            weakref.finalize(self, self._process.kill)
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        if self._process.stdout.peek():
            return pickle.load(self._process.stdout)
        status, self._process = self._process.wait(), None
        return f"the runtime's process ended with {status}"

    def runner(self, model):
        """A function from the model's inputs to its outputs, as torch tensors."""

        def sent(x):
            is_bfloat16 = x.dtype == torch.bfloat16
            return np.array((x.view(torch.uint16) if is_bfloat16 else x).numpy(), order="C"), is_bfloat16

        def run(inputs):
            feeds = {value.name: sent(x) for value, x in zip(model.graph.input, as_outputs(inputs), strict=True)}
            if isinstance(answer := self._ask((model.SerializeToString(), feeds)), str):
                raise RuntimeError(answer)
            return [torch.tensor(y).view(torch.bfloat16) if is_bits else torch.tensor(y) for y, is_bits in answer]

        return run
