"""What goes with a lifted function in a pull request: its row of torchlib's tests, and a script of the fault."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from faithful_ops.cli.lifting.adapting import Function, Lifted


@dataclass(frozen=True)
class _Headline:
    """What is known of a reference form."""

    op_info: str
    model: str
    """A lambda that the stock exporter gets wrong."""
    args: str
    mends_all: bool = True
    """It passes each sample that torchlib skips, or expects to fail."""


_HALVES = "1e-3 * torch.randn(1000).half(), 1e4 * torch.randn(1000).half()"
_BAGS = "torch.randn(10, 4), torch.randint(10, (9,)).int(), torch.tensor([0, 3, 5]).int()"
_SPECTRUM = "(torch.randn(4, 8001, 2),)"
_HEADLINES = {
    "aten_add": _Headline("add", "lambda a, b: torch.add(a, b, alpha=1e-7)", _HALVES),
    "aten_sub": _Headline("sub", "lambda a, b: torch.sub(a, b, alpha=1e-7)", _HALVES),
    "aten__fft_r2c": _Headline(
        "ops.aten._fft_r2c", "lambda x: torch.view_as_real(torch.fft.rfft(x))", "(torch.randn(4, 16000),)"
    ),
    "aten__fft_c2r": _Headline("ops.aten._fft_c2r", "lambda z: torch.fft.irfft(torch.view_as_complex(z))", _SPECTRUM),
    "aten__fft_c2c": _Headline(
        "ops.aten._fft_c2c", "lambda z: torch.view_as_real(torch.fft.fft(torch.view_as_complex(z)))", _SPECTRUM
    ),
    # The row expects float16 to fail because eager has no such transform on a CPU.
    "aten_stft": _Headline(
        "ops.aten.stft",
        "lambda x, w: torch.view_as_real(torch.stft(x, 400, 160, window=w, return_complex=True))",
        "torch.randn(2, 4000), torch.hann_window(400)",
        mends_all=False,
    ),
    "aten_embedding_bag": _Headline(
        "ops.aten.embedding_bag", "lambda w, i, o: torch.nn.functional.embedding_bag(i, w, o)", _BAGS
    ),
}
_SISTERS = {
    "aten_stft_complex": "ops.aten.stft",
    "aten_embedding_bag_padding_idx": "ops.aten.embedding_bag.padding_idx",
}

WRANGLERS = {
    "aten_stft_complex": (
        "_stft_complex_input_wrangler",
        """(
    args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    # Only positional tensors have been given their real representation
    if "window" in kwargs:
        kwargs["window"] = np.stack([kwargs["window"].real, kwargs["window"].imag], axis=-1)
    return args, kwargs""",
    )
}
"""For a new row whose samples need it, the name of the function that adapts them, and the rest of its definition."""

_START = '''"""Shows a fault of {op}, and exits with 1 while it is there."""

import sys

import torch
{imports}

class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def exported(function, args):
    """The function's results on ONNX Runtime."""
    model = Model(function).eval()
    return torch.onnx.export(model, args, dynamo=True, verbose=False{table})(*args)


torch.manual_seed(0)
'''
_ONE_CALL = """function = {model}
args = {args}
want = function(*(x.double() if x.is_floating_point() else x for x in args))
(got,) = exported(function, args)
error = ((got - want).norm() / want.norm()).item()
allowed = 4 * torch.finfo(got.dtype).eps
print(f"The relative error against float64 is {{error:.1e}}, where {{allowed:.1e}} would do.")
sys.exit(not error <= allowed)
"""
_SEARCH = """info = next(info for info in op_db if info.name == "{op_info}")
for dtype in filter(info.supported_dtypes("cpu").__contains__, (torch.float32, torch.float64, torch.int64)):
    samples = [x for x in info.reference_inputs("cpu", dtype) if isinstance(x.input, torch.Tensor)]
    for sample in samples[:20]:
        function = lambda x: info(x, *sample.args, **sample.kwargs)
        want = tree_leaves(function(sample.input.clone()))
        # A function of single values is held to a relative error alone.
        bounds = dict(rtol=1e-5, atol=1e-37) if isinstance(info, UnaryUfuncInfo) else {{}}
        try:
            got = list(exported(function, (sample.input,)))
            torch.testing.assert_close(got, want, equal_nan=True, **bounds)
        except Exception as error:
            sys.exit(f"{{sample.summary()}}\\n{{error.__cause__ or error}}")
print("These samples show no fault.")
"""
_SEARCH_IMPORTS = """from torch.testing._internal.common_methods_invocations import UnaryUfuncInfo, op_db
from torch.utils._pytree import tree_leaves
"""


@functools.cache
def _op_info_names() -> set[str]:
    """Read from torch's source, since importing its table takes long and needs other packages."""
    folder = Path(torch.__file__).parent / "testing" / "_internal"
    files = [*folder.glob("common_methods_invocations.py"), *folder.glob("opinfo/definitions/*.py")]
    pattern = re.compile(r"""(?<!Ref)Info\(\s*['"]([\w.]+)['"]""")
    return {name for file in files for name in pattern.findall(file.read_text(encoding="utf-8"))}


def _headline(lifted: Lifted) -> _Headline | None:
    return _HEADLINES[lifted.functions[0].name] if lifted.target is None else None


def op_info_of(function: Function) -> str | None:
    """The name under which torchlib's tests have samples for it."""
    if headline := _HEADLINES.get(function.name):
        return headline.op_info
    if function.name in _SISTERS or not function.ops or not function.ops[0].startswith("aten::"):
        return _SISTERS.get(function.name)
    name = function.ops[0].removeprefix("aten::").partition(".")[0]
    names = (name, re.sub(r"^(linalg|special|fft)_", r"\1.", name), f"nn.functional.{name}")
    return next(filter(_op_info_names().__contains__, names), None)


def mends_all(lifted: Lifted) -> bool:
    """Whether it is known to pass the samples that torchlib skips, or expects to fail."""
    return bool((headline := _headline(lifted)) and headline.mends_all)


def fault_script(lifted: Lifted) -> str | None:
    """For a reference form it makes one call. For another kernel it goes through PyTorch's samples, if it has any."""
    first = lifted.functions[0]
    op = next(iter(first.ops), None)
    if headline := _headline(lifted):
        # torch has a translation of its own for `add`, which would hide torchlib's.
        is_add = first.name == "aten_add"
        imports = "from onnxscript.function_libs.torch_lib.ops.core import aten_add\n" * is_add
        table = ", custom_translation_table={torch.ops.aten.add.Tensor: aten_add}" * is_add
        return _START.format(op=op, imports=imports, table=table) + _ONE_CALL.format(**vars(headline))
    if op_info := op_info_of(first):
        return _START.format(op=op, imports=_SEARCH_IMPORTS, table="") + _SEARCH.format(op_info=op_info)
    return None
