"""The facts that a report holds. Their field names are the keys of the JSON reports, which users have stored."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Kind = Literal["trace", "export", "translation", "kernel", "cpu_fallback", "fixed_size", "replaced", "guard", "branch"]


@dataclass(frozen=True)
class Place:
    """Where in the model an op is."""

    module: str = ""
    """The path of the submodule, such as "encoder.layers.3". Empty for the model itself."""
    source: str | None = None
    """The file and line, as "/path/model.py:12"."""

    @property
    def line(self) -> str:
        """`source`, relative to the working directory if it lies below that, and else the file's name alone."""
        path = Path(self.source or "")
        near = path.is_relative_to(Path.cwd()) and "site-packages" not in path.parts
        return str(path.relative_to(Path.cwd())) if near else path.name

    def __str__(self) -> str:
        if not self.module:
            return self.line
        return f"{self.line} in {self.module}" if self.source else f"module {self.module}"


@dataclass(frozen=True)
class Finding:
    """One problem, or one replaced op, with every place at which it occurs."""

    kind: Kind
    op: str
    """The ATen op. For "fixed_size", "guard" and "branch" it is the inputs' axes, of which a condition on data has
    none. For "trace" and "export" it is empty."""
    message: str
    advice: str
    count: int
    places: tuple[Place, ...]


@dataclass(frozen=True)
class Errors:
    """One tensor against another. The three maxima are over the values that are finite in both."""

    max_abs: float
    max_rel: float
    max_ulp: float
    differing: float
    """The share of values that are not equal."""
    nan_mismatches: int
    inf_mismatches: int


@dataclass(frozen=True)
class Output:
    name: str
    shape: tuple[int, ...]
    dtype: str
    errors: Errors | None
    """The file against eager. None if their shapes differ."""
    noise: float | None
    """Eager's largest absolute error against the float64 run."""
    excess: float | None
    """The file's worst error, in units of that noise."""
    problem: str | None
    ok: bool
    decided: bool = True
    """False if the noise is so large that zeros or shuffled values would be within it too. Then it is not `ok`."""


@dataclass(frozen=True)
class Run:
    """One input on one provider, with ONNX Runtime's optimisations on or off."""

    input: str
    provider: str
    optimized: bool
    outputs: tuple[Output, ...]
    error: str | None
    """Why the file did not load or run."""
    ok: bool

    @property
    def is_open(self) -> bool:
        """Whether all that keeps it from being `ok` is outputs that the noise leaves undecided."""
        return not self.ok and not self.error and all(output.ok or not output.decided for output in self.outputs)


@dataclass(frozen=True)
class Step:
    """One op of the file, run alone on eager's own inputs."""

    op: str
    place: Place
    error: float
    """Its largest error against eager, as a share of the largest value."""
    noise: float
    """The same for eager against float64."""
    problem: str | None


@dataclass(frozen=True)
class Timing:
    name: str
    milliseconds: float


@dataclass(frozen=True, repr=False)
class Record:
    model: str
    """The model's class name."""
    ok: bool
    notes: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class CheckRecord(Record):
    provider: str
    problems: tuple[Finding, ...]
    replacements: tuple[Finding, ...]
    guards: tuple[Finding, ...] = ()
    """The conditions that the file checks when it runs."""
    branches: tuple[Finding, ...] = ()
    """The conditions for which the file has both sides."""


@dataclass(frozen=True, repr=False)
class VerifyRecord(Record):
    runs: tuple[Run, ...] = ()
    error: str | None = None
    """Why the model did not export."""
    fault: Step | None = None
    """The first op at fault."""
    steps: tuple[Step, ...] = ()
    """Every op in order, if they were run one by one."""
    stock: tuple[Run, ...] = ()
    timings: tuple[Timing, ...] = ()
    stopped: tuple[Run, ...] = ()
    """The runs that ended with an error at sizes that `verify` chose. They have no part in the verdict."""
    default_settings: tuple[Run, ...] = ()
    """The runs with a provider's own settings, such as TF32 on CUDA. They have no part in the verdict."""
    weights: tuple[str, ...] = ()
    """The names of the model's weights for which the file has other values."""
    amplifier: Step | None = None
    """The op that makes the noise too large to tell."""
    advice: str | None = None
    target: str | None = None
    """The target that the file was made for."""
    frozen: tuple[str, ...] = ()
    """The buffers that carry something to the model's next call, and that the file holds at one value."""
    verdict: Literal["holds", "fails", "cannot tell"] = field(init=False)

    def __post_init__(self) -> None:
        failed = [run for run in self.runs if not run.ok]
        is_open = failed and not self.weights and not self.frozen and all(run.is_open for run in failed)
        object.__setattr__(self, "verdict", "holds" if self.ok else "cannot tell" if is_open else "fails")
