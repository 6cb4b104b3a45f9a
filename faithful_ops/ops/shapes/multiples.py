"""Padding an axis to a multiple of a window, as in `pad(x, (0, (7 - n % 7) % 7))`.

torch does not see that the result is a multiple, or that `x[:n]` then has n items. Its formulas for sizes grow with
every layer that does this, and tracing takes minutes. So the padded size is written as `7 * ((n + 6) // 7)`.
"""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.frontend import private
from faithful_ops.ops.symbolic import in_example, is_symbolic
from faithful_ops.registry import Call, traced_as

_LARGEST_WINDOW = 1024


def _window(length: Any, added: Any) -> int | None:
    """The k for which `added` takes `length` to the next multiple of k, whatever the length is."""
    if not (is_symbolic(length) and is_symbolic(added)) or in_example(added) is None:
        return None
    n, residue = length.node.expr, sympy.Dummy(integer=True)
    remainders = [x for x in added.node.expr.atoms(sympy.Function) if type(x).__name__.endswith("Mod")]
    windows = {x.args[1] for x in remainders}
    if len(windows) != 1 or not (k := windows.pop()).is_Integer or not 1 < k <= _LARGEST_WINDOW:
        return None
    # If it depends on nothing but the length's remainder, then k cases are all that there are.
    shifts = {
        x: (sign, x.args[0] - sign * n) for x in remainders for sign in (1, -1) if (x.args[0] - sign * n).is_Integer
    }
    formula = added.node.expr.xreplace({x: sympy.Mod(sign * residue + rest, k) for x, (sign, rest) in shifts.items()})
    holds = formula.free_symbols == {residue} and all(
        formula.xreplace({residue: sympy.Integer(r)}) == -r % k for r in range(k)
    )
    return int(k) if holds else None


def _windows(x: Tensor, pad: Sequence[Any]) -> dict[int, int]:
    pairs = zip(reversed(range(x.ndim)), pad[::2], pad[1::2], strict=False)
    return {dim: k for dim, before, after in pairs if (k := _window(x.shape[dim], before + after))}


def _pads_to_a_multiple(call: Call) -> bool:
    return bool(_windows(call.input, call.pad))


@traced_as(F.pad, family="arguments", when=_pads_to_a_multiple)
def _pad(input: Tensor, pad: Sequence[Any], mode: str = "constant", value: float | None = None) -> Tensor:
    pad = list(pad)
    private.stop_caching(input)  # With such formulas, an entry of the cache takes longer than its op.
    for dim, k in _windows(input, pad).items():
        n, place = input.shape[dim], 2 * (input.ndim - 1 - dim)
        whole = (n + k - 1) // k * k
        torch._check(n <= whole)
        pad[place + 1] = whole - n - pad[place]
    return F.pad(input, pad, mode, value)
