"""Running the model's Python code again, to see whether it makes the calls in a log. No op is computed."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from faithful_ops.frontend import private
from faithful_ops.frontend.guards.assumptions import deciding, is_on_data, with_zero
from faithful_ops.frontend.isolation import standing_in
from faithful_ops.frontend.lowering.sizes import SYMBOLIC
from faithful_ops.frontend.paths.example import weights_of
from faithful_ops.frontend.paths.log import Call, Log, flattened, is_query
from faithful_ops.frontend.paths.path import Facts, Path, implied
from faithful_ops.ops.quantized.stand_ins import quantized_stand_ins

_ONLY_GIVE_A_TENSOR = frozenset(
    """
    arange zeros ones full add sub mul __add__ __sub__ __mul__ __getitem__ cat pad clone view reshape unsqueeze expand
    """.split()  # noqa: SIM905
)
_MOST_SPARE_CALLS = 16


class Departure(BaseException):
    """The run has left the log. The model's own `except Exception` must not catch it."""


class _Rerun(TorchFunctionMode):
    def __init__(self, log: Log) -> None:
        super().__init__()
        self.log, self.position, self._questions = log, 0, 0
        self._spare_calls = 0
        self.returned: list[Any] = []
        self._stands_for: dict[int, list[Any]] = {}
        """By a tensor's id: the tensor, which stays alive so, and then those of the log that it stands for."""

    def _bind(self, tensor: Any, logged: Any) -> None:
        if isinstance(tensor, Tensor):
            self._stands_for.setdefault(id(tensor), [tensor]).append(logged)

    def _is_same_number(self, given: Any, logged: Any) -> bool:
        raise NotImplementedError

    def _is_same(self, given: Any, logged: Any) -> bool:
        if isinstance(given, SYMBOLIC) or isinstance(logged, SYMBOLIC):
            return self._is_same_number(given, logged)
        if isinstance(given, Tensor):
            return any(x is logged for x in self._stands_for.get(id(given), [given]))
        is_plain = isinstance(given, int | float | complex | str | torch.device) and type(given) is type(logged)
        return given is logged or (is_plain and repr(given) == repr(logged))

    def _are_same(self, given: list[Any], logged: list[Any]) -> bool:
        return len(given) == len(logged) and all(map(self._is_same, given, logged))

    def _next(self, call: Call) -> Call:
        logged = self.log.calls[self.position] if self.position < len(self.log.calls) else None
        if logged is None or (call.func, call.nesting, call.settings) != (logged.func, logged.nesting, logged.settings):
            raise Departure
        if not self._are_same(call.leaves, logged.leaves):
            raise Departure
        self.position += 1
        return logged

    def _next_unless_spare(self, call: Call, kwargs: Any) -> Call | None:
        """None for a call that the log lacks, but that changes nothing unless its result is used."""
        try:
            return self._next(call)
        except Departure:
            self._spare_calls += 1
            is_harmless = getattr(call.func, "__name__", "") in _ONLY_GIVE_A_TENSOR and "out" not in (kwargs or {})
            if not is_harmless or self._spare_calls > _MOST_SPARE_CALLS:
                raise
        return None

    def _only_moves_items(self, func: Any, args: Any) -> bool:
        """A `contiguous` that the log lacks changes nothing in a file, unless it parts a tensor from later writes."""
        if func is not Tensor.contiguous or any(x.func is func for x in self.log.calls[self.position :][:1]):
            return False
        return not any(
            private.writes_to(x) for x in self._stands_for.get(id(args[0]), args[:1]) if isinstance(x, Tensor)
        )

    def _count_question(self) -> None:
        self._questions += 1
        if self._questions > 10_000 + 10 * len(self.log.calls):
            raise Departure

    def informs_torch(self, line: str | None) -> bool:
        return False

    def known(self, formula: sympy.Basic) -> bool | None:
        return None

    def number(self, node: Any, line: str | None) -> float | None:
        raise Departure

    def run(self, model: Any, inputs: list[Any]) -> None:
        """It returns if the model does all that it did when it was traced."""
        args, kwargs = private.tree_unflatten(inputs, self.log.input_nesting)
        for tensor, logged in zip(inputs, self.log.inputs, strict=True):
            self._bind(tensor, logged)
        with _as_if_traced(model), self.log.surroundings(model):
            for name, weight in weights_of(model).items():
                self._bind(weight, self.log.weights.get(name))
            with self, deciding(self):  # type: ignore[arg-type]
                result = model.forward(*args, **kwargs)
            results, nesting = private.tree_flatten((result, weights_of(model)))
        self.returned = private.tree_leaves(result)
        is_done = self.position == len(self.log.calls) and nesting == self.log.result_nesting
        if not (is_done and self._are_same(results, self.log.results)):
            raise Departure


@contextlib.contextmanager
def _as_if_traced(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in (standing_in(model), warnings.catch_warnings(), torch.set_grad_enabled(torch.is_grad_enabled())):
            stack.enter_context(context)
        warnings.simplefilter("ignore")
        stack.enter_context(quantized_stand_ins(model))
        stack.enter_context(private.compiling())
        if torch.__version__ >= "2.8":
            stack.enter_context(private.symbolic_max_and_min())
        yield


class Replay(_Rerun):
    """Along another path, with the sizes left symbolic. Each call gets its logged result, so this takes little time."""

    def __init__(self, log: Log, path: Path, fixed: dict[sympy.Basic, sympy.Basic]) -> None:
        """`fixed` has the sizes that are one number on this path."""
        super().__init__(log)
        self.path, self._fixed = path, fixed
        self._unknown = torch.empty(0)
        """It stands for the result of each spare call."""

    def _is_same_number(self, given: Any, logged: Any) -> bool:
        first, second = (
            with_zero(x.node.expr).xreplace(self._fixed) if isinstance(x, SYMBOLIC) else x for x in (given, logged)
        )
        return not isinstance(first, Tensor) and not isinstance(second, Tensor) and bool(first == second)

    def _answers(self, logged: Call) -> list[bool]:
        self._count_question()
        return [
            self.path.answer(x.formula, lambda x=x: x)  # type: ignore[misc]
            if x.on_data
            else self.path.on_sizes(x.formula, x.answer, x.line)
            for x in logged.decisions
        ]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_query(func):
            if any(x is self._unknown for x in args):
                raise Departure
            return func(*args, **(kwargs or {}))
        if self._only_moves_items(func, args):
            return args[0]
        if (logged := self._next_unless_spare(Call.of(func, args, kwargs or {}), kwargs)) is None:
            return self._unknown
        answers = self._answers(logged)
        if isinstance(logged.result, bool) and len(answers) == 1 and logged.decisions[0].on_data:
            return answers[0]
        if answers != [decision.answer for decision in logged.decisions]:
            raise Departure
        return list(logged.result) if isinstance(logged.result, list) else logged.result

    def known(self, formula: sympy.Basic) -> bool | None:
        return implied(formula, self.path.facts)

    def truth(self, node: Any, formula: sympy.Basic, line: str | None) -> bool | None:
        if is_on_data(formula):
            if private.known_value(node.shape_env, node.expr) is not None:
                return None
            if (logged := self._next(Call.of(None))).decisions[0].formula != formula:
                raise Departure
            return self._answers(logged)[0]
        self._count_question()
        return self.path.on_sizes(formula, bool(node.hint), line)


class DryRun(_Rerun):
    """Along the same path, on fake tensors of other sizes. These have no values."""

    def __init__(self, log: Log, facts: Facts) -> None:
        """`facts` are the path's answers on data, which need not be those of the path that was logged."""
        super().__init__(log)
        self._facts = facts
        self.numbers: list[tuple[sympy.Basic, Any]] = []
        """Each formula that the trace passed to a call, with the number that this run passed."""
        self.shapes: dict[int, tuple[list[tuple[Any, Any]], list[Any]]] = {}
        """By a call's position: the traced and the true shape of each of its tensors, and its true results."""
        self.has_departed = False

    def _answer(self, logged: Call) -> bool:
        known = implied(logged.decisions[0].formula, self._facts)
        return logged.decisions[0].answer if known is None else known

    def _is_same_number(self, given: Any, logged: Any) -> bool:
        if not isinstance(logged, SYMBOLIC) or isinstance(given, Tensor):
            return False
        if not is_on_data(logged.node.expr) and not isinstance(given, SYMBOLIC):
            self.numbers.append((logged.node.expr, given))
        return True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_query(func):
            return func(*args, **kwargs)
        self._count_question()
        if self._only_moves_items(func, args):
            moved = func(*args, **kwargs)
            self._stands_for[id(moved)] = [moved, *self._stands_for.get(id(args[0]), [None, args[0]])[1:]]
            return moved
        call, logged, known = Call.of(func, args, kwargs), None, len(self.numbers)
        # After a departure it goes on, since at a size that the model refuses the file may do anything.
        try:
            logged = None if self.has_departed else self._next_unless_spare(call, kwargs)
        except Departure:
            self.has_departed = True
        if logged is None:
            del self.numbers[known:]
            return func(*args, **kwargs)
        if isinstance(logged.result, bool) and any(decision.on_data for decision in logged.decisions):
            return self._answer(logged)
        results, traced = flattened(result := func(*args, **kwargs))[1], flattened(logged.result)[1]
        self.has_departed = len(results) != len(traced)
        for tensor, earlier in zip(results, traced, strict=False):
            self._bind(tensor, earlier)
        pairs = [(x.shape, y.shape) for x, y in zip(logged.leaves, call.leaves, strict=True) if isinstance(y, Tensor)]
        self.shapes[self.position - 1] = pairs, [x for x in results if isinstance(x, Tensor)]
        return result

    def truth(self, node: Any, formula: sympy.Basic, line: str | None) -> bool | None:
        if private.known_value(node.shape_env, node.expr) is not None:
            return None
        if self.has_departed:
            raise Departure
        return self._answer(self._next(Call.of(None)))
