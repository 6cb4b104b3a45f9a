"""One trace of the model along one path. Its conditions are answered here, and its calls are logged."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from faithful_ops.frontend import private
from faithful_ops.frontend.guards.assumptions import deciding, own_formula, source_line, with_zero
from faithful_ops.frontend.patching import around_forward
from faithful_ops.frontend.paths.example import Example, Flow, weights_of
from faithful_ops.frontend.paths.log import CALL, Call, Log, changes_a_shape, is_query
from faithful_ops.frontend.paths.path import Decision, Path, implied, statement_at
from faithful_ops.onnx.guards import short_line
from faithful_ops.onnx.size_formulas import is_computable
from faithful_ops.ops.symbolic import in_example

_TRUTHS = (Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero)
_NUMBERS = (Tensor.__int__, Tensor.__index__)
_ROWS = (Tensor.unbind, torch.unbind)


class EndlessError(RuntimeError):
    """Answers that no input gives can keep a `while` going for ever."""


def _as_tensor(number: Any, dtype: torch.dtype) -> Tensor:
    return torch.scalar_tensor(number, dtype=dtype)


class Recording(TorchFunctionMode):
    def __init__(self, example: Example, start: Path, most_questions: float, fixes_counts: bool) -> None:
        """With `fixes_counts`, a number from data that Python needs, as for a `range`, is fixed at the example's."""
        super().__init__()
        self._example, self._start = example, start
        self._most_questions, self.fixes_counts = most_questions, fixes_counts
        self._begin()

    def _begin(self) -> None:
        self.path = Path(self._start.given, self._start.point)
        self.log: Log | None = None
        self.marks: dict[str, Decision] = {}
        """The decisions on data, by the message of the assertion that each has left in the graph."""
        self.written: set[str] = set()
        self.questions = 0
        self._flow: Flow | None = None
        self._call: Call | None = None
        self._sizes: set[sympy.Basic] | None = None
        self._truths: dict[int, sympy.Symbol] = {}

    def around(
        self, model: Any, surroundings: Callable[[Any], contextlib.AbstractContextManager[None]]
    ) -> contextlib.AbstractContextManager[None]:
        """Inside, the model's `forward` runs in this mode, and so above the modes that tracing adds."""
        self._surroundings = surroundings

        def recorded(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            try:
                return self._run(model, forward, args, kwargs)
            except SystemExit as stop:
                if not self._start.given:
                    raise
                raise RuntimeError(f"the model exits with {stop}").with_traceback(stop.__traceback__) from None

        return around_forward(model, recorded)

    def _run(self, model: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._begin()  # The exporter traces again if it has to refine the dynamic shapes.
        self._tracer = get_proxy_mode().tracer  # type: ignore[union-attr]
        inputs, nesting = private.tree_flatten((args, kwargs))
        self.log = log = Log(inputs, nesting, weights_of(model), self._surroundings)
        ports = (node.meta.get("val") for node in self._tracer.graph.find_nodes(op="placeholder"))
        sizes = (n for x in ports for n in getattr(x, "shape", [x]) if isinstance(n, torch.SymInt))
        self._sizes = {with_zero(own_formula(n)) for n in sizes}
        self._flow = Flow(self._example, self._tracer, evaluates=not self._start.given)
        with self._flow.worker:
            with self, deciding(self):
                result = forward(*args, **kwargs)
            after = weights_of(model)
            if self.marks:
                self.written = self._flow.written_buffers() | {x for x in after if after[x] is not log.weights.get(x)}
        log.results, log.result_nesting = private.tree_flatten((result, after))
        self._flow = None
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or is_query(func) or (log := self.log) is None:
            return func(*args, **kwargs)
        log.is_whole &= not (changes_a_shape(func) or isinstance(func, private.HigherOrderOperator))
        log.calls.append(call := Call.of(func, args, kwargs))
        last, self._call = next(iter(reversed(self._tracer.graph.nodes)), None), call
        try:
            result = self._result(func, args, kwargs)
        finally:
            self._call = None
        call.result = list(result) if isinstance(result, list) else result
        for node in reversed(self._tracer.graph.nodes):
            if node is last:
                break
            node.meta["custom"] = {**node.meta.get("custom", {}), CALL: len(log.calls) - 1}
        return result

    def _result(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in _TRUTHS and self._is_ours() and getattr(args[0], "constant", None) is None:
            x = args[0]
            torch._check(x.numel() == 1, lambda: "Boolean value of Tensor with more than one value is ambiguous")
            return self._on_data(
                None, (x if x.dtype == torch.bool else x != 0).reshape(()), source_line(sys._getframe())
            )
        if func is Tensor.__contains__ and self._is_ours():
            return self._on_data(None, (args[0] == args[1]).any(), source_line(sys._getframe()))
        if func in _NUMBERS and self.fixes_counts and isinstance(item := args[0].long().item(), torch.SymInt):
            return self.number(item.node, source_line(sys._getframe()))
        if func in _ROWS and self.fixes_counts:
            return self._rows(*args, **kwargs)
        return func(*args, **kwargs)

    def _rows(self, input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
        """`for row in x.nonzero()` needs their number."""
        size: Any = input.shape[dim]
        count = self.number(size.node, source_line(sys._getframe())) if in_example(size) is None else None
        return input.unbind(dim) if count is None else tuple(input.select(dim, k) for k in range(int(count)))

    def _is_ours(self) -> bool:
        """`torch.cond` traces its sides into graphs of their own."""
        return self._flow is not None and getattr(get_proxy_mode(), "tracer", None) is self._tracer

    def _count_question(self) -> None:
        self.questions += 1
        if self.questions > self._most_questions:
            raise EndlessError

    def _on_data(self, formula: sympy.Basic | None, truth: Tensor, line: str | None, is_count: bool = False) -> bool:
        """`truth` is the graph's last node."""
        assert self._flow is not None and self.log is not None
        self._count_question()
        number, sources, value = self._flow.latest()
        key = self._truths.setdefault(number, sympy.Symbol(f"b{len(self._truths)}")) if formula is None else formula
        guess = is_count or (self._example.last_answers.get(line, False) if value is None else bool(value))
        answer = self.path.answer(key, lambda: Decision(key, guess, line, True, is_count, sources))
        if not self._start.given:
            self._example.last_answers[line] = answer
        decision = Decision(key, answer, line, True, is_count, sources)
        if self._call is None:
            self.log.calls.append(Call.of(None))
        self.log.calls[-1].decisions.append(decision)
        if key in self.path.facts and all(x.formula != key for x in self.marks.values()):
            # By this the program stands alone: it fails on data that leads elsewhere.
            self.marks[message := f"The condition at {short_line(line)} must be {answer} [{key}]"] = decision
            torch.ops.aten._assert_async.msg(truth if answer else truth.logical_not(), message)
        return answer

    def truth(self, node: Any, formula: sympy.Basic, line: str | None) -> bool | None:
        """The answer to the model's condition on sizes or on numbers from data. None leaves it to torch."""
        if self._flow is not None and not self._is_ours():
            return None
        is_known = self._sizes is None or formula.free_symbols <= self._sizes
        if node.hint is not None and is_known and is_computable(formula):
            self._count_question()
            answer = self.path.on_sizes(formula, bool(node.hint), line)
            if self._call is not None:
                self._call.decisions.append(Decision(formula, answer, line))
            return answer
        if not self._is_ours() or private.known_value(node.shape_env, node.expr) is not None:
            return None
        with private.no_function_modes():
            return self._on_data(formula, _as_tensor(torch.SymBool(node), torch.bool), line)

    def informs_torch(self, line: str | None) -> bool:
        """After `assert n == 512`, torch may take n for a constant. A branch's answer is kept from it."""
        return statement_at(line) in ("assert", "while")

    def known(self, formula: sympy.Basic) -> bool | None:
        return implied(formula, self.path.facts)

    def number(self, node: Any, line: str | None) -> float | None:
        """A number that only weights and sizes decide is always fixed, as a size would be."""
        if (
            not (self._is_ours() and self._flow is not None)
            or private.known_value(node.shape_env, node.expr) is not None
        ):
            return None
        with private.no_function_modes():
            is_float = node.pytype is float
            item = _as_tensor(
                *((torch.SymFloat(node), torch.float64) if is_float else (torch.SymInt(node), torch.int64))
            )
            _, sources, value = self._flow.latest()
            if value is None or (sources is None and (is_float or not self.fixes_counts)):
                return None
            self._on_data(None, item == value, line, is_count=True)
        assert self.log is not None
        self.log.is_whole = False
        return node.pytype(value)
