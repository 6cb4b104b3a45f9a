"""The equations that an Einsum node does not take, or does not add up exactly."""

import collections
import string

import torch
from torch import Tensor

from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.target import Fault
from faithful_ops.ops.entries import missing
from faithful_ops.ops.symbolic import is_symbolic
from faithful_ops.registry import Call


def _ellipsis_ranks(equation: str, tensors: list[Tensor]) -> list[int]:
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    return [x.ndim - (len(term) - 3) for term, x in zip(terms, tensors, strict=True) if "..." in term]


def _spelt_out(equation: str, tensors: list[Tensor]) -> tuple[list[str], str]:
    """Each operand's letters and the result's. The axes of an ellipsis get letters too, counted from the last."""
    ranks = _ellipsis_ranks(equation, tensors)
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(ranks, default=0)]
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    for rank in ranks:
        inputs = inputs.replace("...", spare[len(spare) - rank :], 1)
    return inputs.split(","), output.replace("...", spare)


def _is_one(size: int) -> bool:
    """Whether it is 1 at every size of the inputs."""
    return not is_symbolic(size) and size == 1


def _lone_letters(terms: list[str], output: str) -> set[str]:
    """Those that one operand alone has, and that the result lacks."""
    return {letter for letter in "".join(terms) if sum(letter in term for term in terms) == 1} - set(output)


def _adds_up_inexactly(tensors: list[Tensor]) -> bool:
    through_floats = target_suffers(Fault.INTEGERS_THROUGH_FLOAT64) or target_suffers(Fault.INT64_HAS_32_BITS)
    return tensors[0].dtype == torch.int64 and through_floats


def _widens(equation: str, tensors: list[Tensor]) -> bool:
    """Eager takes an axis that only one operand has, or that the others broadcast, by `sum`, which gives int64."""
    if tensors[0].is_floating_point() or tensors[0].dtype == torch.int64:
        return False
    terms, output = _spelt_out(equation, tensors)
    holders = collections.Counter(
        letter
        for term, x in zip(terms, tensors, strict=True)
        for letter, size in dict(zip(term, x.shape, strict=True)).items()
        if letter not in output and (len(tensors) == 1 or not _is_one(size))
    )
    return 1 in holders.values()


def _broadcast_axes(equation: str, tensors: list[Tensor]) -> list[list[int]]:
    """Each operand's axes of 1 that stand for longer ones, on a target that cannot take those."""
    if not target_suffers(Fault.EINSUM_CANNOT_BROADCAST):
        return [[] for _ in tensors]
    terms, _ = _spelt_out(equation, tensors)
    axes = [list(zip(term, x.shape, strict=True)) for term, x in zip(terms, tensors, strict=True)]
    longer = {letter for own in axes for letter, size in own if not _is_one(size)}
    return [[k for k, (letter, size) in enumerate(own) if letter in longer and _is_one(size)] for own in axes]


def _is_beyond_einsum(call: Call) -> bool:
    if any(_broadcast_axes(call.equation, call.tensors)):
        return True
    if len(set(_ellipsis_ranks(call.equation, call.tensors))) > 1 or _widens(call.equation, call.tensors):
        return True
    return _adds_up_inexactly(call.tensors) and bool(_lone_letters(*_spelt_out(call.equation, call.tensors)))


@missing(
    "einsum",
    bound="that of the sums",
    fixes="ellipses for different numbers of axes do not load, and an integer sum over one operand loses bits",
    when=_is_beyond_einsum,
    takes_half=True,
)
def einsum(equation: str, tensors: list[Tensor], *, path: list[int] | None = None) -> Tensor:
    operands = [x.long() for x in tensors] if _widens(equation, tensors) else list(tensors)
    terms, output = _spelt_out(equation, tensors)
    for i, axes in enumerate(_broadcast_axes(equation, tensors)):
        if axes:
            terms[i] = "".join(letter for k, letter in enumerate(terms[i]) if k not in axes)
            operands[i] = operands[i].squeeze(axes)
    lone = _lone_letters(terms, output) if _adds_up_inexactly(operands) else set()
    for i, term in enumerate(terms):
        if summed := "".join(sorted(lone & set(term))):
            terms[i] = "".join(sorted(set(term) - lone))
            operands[i] = torch.ops.aten.einsum(f"{term}->{summed}{terms[i]}", [operands[i]]).sum([*range(len(summed))])
    return torch.ops.aten.einsum(f"{','.join(terms)}->{output}", operands)
