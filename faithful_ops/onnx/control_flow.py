"""Ifs and Loops, for kernels and passes. Their bodies are written as Python functions."""

import itertools
from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnxscript import evaluator

from faithful_ops.onnx.builder import Builder
from faithful_ops.onnx.context import RefusedError, target_suffers
from faithful_ops.onnx.graph import BOOL, INT64, const, dtype_of, node_of, op, typed
from faithful_ops.onnx.target import Fault

Way = Callable[[], Sequence[ir.Value]]
"""Builds the nodes of a branch, and gives its results."""


def subgraph(name: str, body: Callable[..., Sequence[ir.Value]], *inputs: ir.Value) -> ir.Graph:
    """The graph that `body(*inputs)` makes, for an If or a Loop. It may use the values around it."""
    builder = Builder(name, getattr(evaluator.default(), "notes", None))
    with builder.as_current():
        outputs = body(*inputs)
    return ir.Graph(inputs, outputs, nodes=builder.nodes, name=name)


def with_results(first: ir.Value, count: int) -> list[ir.Value]:
    """A node with a subgraph is made with one output, however many the subgraph has."""
    node = node_of(first)
    node.resize_outputs(count)
    return list(node.outputs)


def choose_all(
    name: str, test: ir.Value, then: Way, otherwise: Way, dtype: ir.DataType | Sequence[ir.DataType]
) -> list[ir.Value]:
    """An If: only the branch that `test` selects is run. `dtype` is that of all the results, or of each."""
    first, second = subgraph(f"{name}_then", then), subgraph(f"{name}_else", otherwise)
    types = [dtype] * len(first.outputs) if isinstance(dtype, ir.DataType) else dtype
    for result, own in zip((*first.outputs, *second.outputs), (*types, *types), strict=True):
        result.dtype = own
    return with_results(op.If(test, then_branch=first, else_branch=second), len(first.outputs))


def choose(
    name: str, test: ir.Value, then: Callable[[], ir.Value], otherwise: Callable[[], ir.Value], dtype: ir.DataType
) -> ir.Value:
    """`choose_all`, for one result."""
    return choose_all(name, test, lambda: [then()], lambda: [otherwise()], dtype)[0]


def replaced_if(
    name: str, test: ir.Value, results: Sequence[ir.Value], others: Way, dtype: ir.DataType
) -> list[ir.Value]:
    """`others()` if the scalar `test` is true, and else `results`.

    It is a Loop of one pass or none. With none it copies the results, and takes under a third of an If's fixed time.
    """
    states = ((x, dtype) for x in results)
    return iterate(name, const(1), lambda *_: (None, *others()), *states, starts=test)


def iterate(
    name: str,
    most: ir.Value,
    step: Callable[..., Sequence[ir.Value | None]],
    *states: tuple[ir.Value, ir.DataType],
    starts: ir.Value | None = None,
) -> list[ir.Value]:
    """`go_on, *states = step(turn, *states)`, at most `most` times. Each state comes with its type.

    The loop ends after a pass whose `go_on`, a scalar, is false. None stands for true.
    A step may give further values, with their types set. Those of all passes are stacked, and follow the states.
    """
    types = [BOOL, *(dtype for _, dtype in states)]

    def body(turn: ir.Value, go_on: ir.Value, *carried: ir.Value) -> Sequence[ir.Value]:
        results: list[ir.Value] = []
        for x, dtype in itertools.zip_longest(step(turn, *carried), types):
            # Each output of a body must be a new value of that body.
            is_new = x is not None and (node := x.producer()) is not None and str(node.name).startswith(f"{name}_")
            if x is None:
                results.append(op.And(go_on, go_on))
            else:
                results.append(x if is_new and x not in results else op.Identity(x))
                dtype = dtype or dtype_of(x)
            results[-1].dtype = dtype
        return results

    carried = (ir.val(f"{name}_state_{index}", dtype) for index, dtype in enumerate(types[1:]))
    graph = subgraph(name, body, ir.val(f"{name}_turn", INT64, []), ir.val(f"{name}_go_on", BOOL, []), *carried)
    node = node_of(op.Loop(most, starts or const(True, BOOL), *(value for value, _ in states), body=graph))
    # torch's tracer repeats the first two inputs in front of the variadic ones.
    for index, (value, _) in enumerate(states, 2):
        node.replace_input_with(index, value)
    node.resize_inputs(2 + len(states))
    return with_results(node.outputs[0], len(graph.outputs) - 1)


def repeat(
    name: str, count: ir.Value, step: Callable[[ir.Value, ir.Value], ir.Value], state: ir.Value, dtype: ir.DataType
) -> ir.Value:
    """`state = step(turn, state)`, `count` times."""
    return iterate(name, count, lambda turn, x: (None, step(turn, x)), (state, dtype))[0]


def stack(name: str, count: ir.Value, step: Callable[[ir.Value], ir.Value], dtype: ir.DataType) -> ir.Value:
    """The results of `step(turn)` for `count` turns, stacked. They must all have one shape."""
    return iterate(name, count, lambda turn: (None, typed(step(turn), dtype)))[0]


def refuse_where_loops_go_wrong() -> None:
    """For a kernel whose Loop has no form that such a target is known to get right."""
    if target_suffers(Fault.MUDDLES_LOOP_VALUES):
        raise RefusedError("this target gets its Loop wrong", "use another runtime")
