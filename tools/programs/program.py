"""A program, and the drawing of one from a seed."""

import contextlib
import functools
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.programs import vocabulary

FREE_SIZES = (5, 6)
"""An input's axis of one of these sizes is dynamic. The static ones are shorter."""
_TYPES = (
    *[torch.float32] * 6,
    torch.float64,
    torch.float16,
    torch.int64,
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.bool,
)
_LARGEST = 4000


@dataclass(frozen=True)
class Step:
    result: str | None
    """None for a write in place."""
    text: str
    rounds: bool = False

    @property
    def operands(self) -> list[str]:
        return re.findall(r"\bv\d+\b", self.text)

    def __str__(self) -> str:
        return f"{self.result} = {self.text}" if self.result else self.text


@dataclass(frozen=True)
class Program:
    seed: int
    inputs: tuple[tuple[torch.dtype, tuple[int, ...]], ...]
    steps: tuple[Step, ...]
    buffers: int = 0
    """So many of the last inputs are a module's buffers, which keep what is written to them."""

    @property
    def stands_alone(self) -> bool:
        """Paths multiply, so a program that branches does not share a file with others."""
        return bool(self.buffers) or any(" if " in step.text or "max(v" in step.text for step in self.steps)

    @functools.cached_property
    def outputs(self) -> list[str]:
        """The values that nothing reads, and those that are written to."""
        read = {name for step in self.steps if step.result for name in step.operands}
        written = {step.operands[0] for step in self.steps if not step.result}
        return [x.result for x in self.steps if x.result and (x.result not in read or x.result in written)]

    @property
    def rounded(self) -> set[str | None]:
        names: set[str | None] = set()
        for step in self.steps:
            if step.rounds or names.intersection(step.operands):
                names.add(step.result)
        return names

    def values(self, *tensors: Tensor) -> dict[str, Tensor]:
        scope = {"torch": torch, "F": F, **{f"v{i}": x for i, x in enumerate(tensors)}}
        exec("\n".join(map(str, self.steps)), scope)  # The text is our own vocabulary's.
        return {name: x for name, x in scope.items() if isinstance(x, Tensor)}

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        values = self.values(*tensors)
        return [values[name] for name in self.outputs]

    def arguments(self, sizes: Sequence[Mapping[int, int]] = (), turn: int = 0) -> list[Tensor]:
        """Inputs whose sizes are replaced as each one's mapping says. One program in 8 gets a NaN or an infinity."""
        draws, tensors = torch.Generator().manual_seed(self.seed + 2**32 * turn + turn), []
        for (dtype, shape), replaced in zip(self.inputs, [*sizes, *[{}] * len(self.inputs)], strict=False):
            whole = torch.randint(-12, 13, [replaced.get(n, n) for n in shape], generator=draws)
            x = (
                whole > 0
                if dtype == torch.bool
                else whole / 4
                if dtype.is_floating_point
                else whole.abs()
                if dtype == torch.uint8
                else whole
            )
            tensors.append(x.to(dtype))
        # Which bins of a transform become NaN, and which infinite, depends on its algorithm.
        has_transform = any("fft" in step.text for step in self.steps)
        if self.seed % 8 == 7 and tensors[0].is_floating_point() and not has_transform:
            tensors[0].view(-1)[1:2] = torch.nan if self.seed % 16 == 7 else -torch.inf
        return tensors

    def __str__(self) -> str:
        state = f", of which {self.buffers} buffers" * bool(self.buffers)
        inputs = (f"v{i}: {str(dtype)[6:]}{list(shape)}" for i, (dtype, shape) in enumerate(self.inputs))
        return "\n    ".join(
            [
                f"seed {self.seed}: {', '.join(inputs)}{state}",
                *map(str, self.steps),
                f"return {', '.join(self.outputs)}",
            ]
        )


def _inputs(draw: random.Random, likes_free_sizes: bool) -> tuple[tuple[torch.dtype, tuple[int, ...]], ...]:
    """Shapes that have much in common, so that many statements on two values are valid."""
    first = [draw.choice((2, 3, 3, 4)) for _ in range(draw.choice((1, 2, 2, 3, 3)))]
    for size in FREE_SIZES[: draw.choice((1, 2) if likes_free_sizes else (0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 2))]:
        first[draw.randrange(len(first))] = size
    likes: tuple[list[int], ...] = (first, first, first[-1:], first[::-1], [*first[:-1], 1], [])
    shapes = [first, *(draw.choice(likes) for _ in range(draw.randint(0, 2)))]
    usual = draw.choice(_TYPES)
    return tuple((usual if draw.random() < 0.7 else draw.choice(_TYPES), tuple(shape)) for shape in shapes)


def _step(draw: random.Random, program: Program, values: Mapping[str, Tensor]) -> Step | None:
    lists: tuple[list[str], ...] = (vocabulary.GENTLE, vocabulary.SHARP, vocabulary.ROUNDED, vocabulary.WRITES)
    lists += (vocabulary.BRANCHES, vocabulary.BRANCHING_WRITES)
    branches = program.seed % 3 == 0
    (statements,) = draw.choices(lists, (11, 4, 3, 3 + 6 * program.buffers, 8 * branches, 2 * branches))
    writes, own = statements in (vocabulary.WRITES, vocabulary.BRANCHING_WRITES), len(program.inputs) - program.buffers
    names = [name for name in values if statements is vocabulary.GENTLE or name not in program.rounded]
    # Recent values are the likeliest, which makes chains.
    a, b, c = draw.choices(names, [2**i for i in range(len(names))]) + draw.choices(names, k=2)
    if program.buffers and draw.random() < 0.5:
        buffer = f"v{draw.randrange(own, len(program.inputs))}"
        a, b = (buffer, b) if writes else (a, buffer)
    if writes:
        # A file cannot write to its inputs, and eager leaves a write to overlapping memory undefined.
        shared = [x for x in [*list(values)[:own], b] if _shares_memory(values[x], values[a])]
        if shared or 0 in values[a].stride() or any("unfold" in step.text for step in program.steps):
            return None
    rank = max(values[a].ndim, 1)
    d, e = (draw.randrange(-rank, rank) for _ in range(2))
    k, s, t = draw.randint(1, 3), draw.choice((0, 1, -1, 2, 0.5, -1.5, 1.0)), draw.choice(_TYPES)
    text = draw.choice(statements).format(a=a, b=b, c=c, d=d, e=e, k=k, s=s, t=t)
    return Step(None if writes else f"v{len(values)}", text, statements is vocabulary.ROUNDED)


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def drawn(seed: int) -> Program:
    """A program of 3 to 10 statements that eager runs. One in 3 may branch, and one in 5 has buffers."""
    draw = random.Random(seed)
    inputs = _inputs(draw, likes_free_sizes=seed % 6 == 0)
    dtype, shape = inputs[0]
    fixed = [sizes for sizes in (shape, shape[-1:], ()) if not set(sizes) & set(FREE_SIZES)]
    buffers = tuple((dtype, draw.choice(fixed)) for _ in range(draw.randint(1, 2) * (seed % 5 == 0)))
    program, length = Program(seed, inputs + buffers, (), len(buffers)), draw.randint(3, 10)
    values = program.values(*program.arguments())
    while len(program.steps) < length:
        if (step := _step(draw, program, values)) is None:
            continue
        longer = replace(program, steps=(*program.steps, step))
        with contextlib.suppress(RuntimeError, IndexError, TypeError, ValueError, AssertionError, ZeroDivisionError):
            found = longer.values(*program.arguments())
            is_tensor = step.result is None or step.result in found
            if is_tensor and all(0 < x.numel() <= _LARGEST and x.ndim <= 5 for x in found.values()):
                program, values = longer, found
    return program
