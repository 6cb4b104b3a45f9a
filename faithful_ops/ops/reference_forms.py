"""The list of reference forms: plain versions of the headline kernels, each in its topic's `reference.py`.

No export uses them. The tests hold the tuned kernels to them, and `faithful-ops lift` prints them. So they are
written as torchlib's own functions are: they import nothing of ours, and are formatted for 95 columns as well as 120.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from faithful_ops.registry import Function


@dataclass(frozen=True)
class ReferenceForm:
    function: Callable[..., Any]
    ops: tuple[str, ...]
    fixes: str
    """What goes wrong in torchlib's function."""
    bound: str
    is_complex: bool = False
    """It takes the calls that have a complex argument, as a pair."""


REFERENCE_FORMS: list[ReferenceForm] = []


def reference_form(*ops: str, fixes: str, bound: str, is_complex: bool = False) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        REFERENCE_FORMS.append(ReferenceForm(function, ops, fixes, bound, is_complex))
        return function

    return enter
