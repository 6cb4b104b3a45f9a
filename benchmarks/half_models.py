"""What keeping every rounding costs on two transformers, and what it gives. Needs the [models] extra."""

import copy
import functools
import logging
import warnings

import torch
import transformers

from benchmarks.timing import Workload, best_times, export
from faithful_ops.diagnose.runtime import Runner
from tests.harness import relative_error

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2")
TEXT = "A file that computes what PyTorch computed is one that nobody has to check by hand. " * 8


class HiddenStates(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name, use_cache=False).eval()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens).last_hidden_state


def tokens_for(name: str) -> torch.Tensor:
    return transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :128]


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| model | type | error: eager | stock | faithful | ms: stock | faithful | nodes: stock | faithful |")
    print("|---" * 9 + "|")
    for name in MODELS:
        tokens, original = tokens_for(name), HiddenStates(name).requires_grad_(False)
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            model = copy.deepcopy(original).to(dtype)
            truth = copy.deepcopy(model).double()(tokens)
            # The stock bfloat16 file does not load.
            files = [export(Workload(model, (tokens,)), ours) for ours in (False, True)[dtype == torch.bfloat16 :]]
            runs = [functools.partial(Runner(file, threads=1), [tokens]) for file in files]
            gap = ["-"] * (2 - len(files))
            cells = [f"{relative_error(model(tokens), truth):.1e}"]
            cells += [*gap, *(f"{relative_error(run()[0], truth):.1e}" for run in runs)]
            cells += [*gap, *(f"{ms:.1f}" for ms in best_times(runs, 10))]
            cells += [*gap, *(str(len(file.graph.node)) for file in files)]
            print(f"| {name.split('/')[1]} | {str(dtype)[6:]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
