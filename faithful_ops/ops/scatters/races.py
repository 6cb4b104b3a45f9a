"""Scatters that add whole rows, for a target whose threads would lose some of a large ScatterND's updates.

ScatterElements cannot race, but it takes ten to a hundred times as long. A ScatterND that is small enough stays on one
thread, so a large one is cut into small ones wherever that pays.
"""

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.context import RefusedError, branches_are_cheap, target_is_slow_at, target_suffers
from faithful_ops.onnx.control_flow import choose, repeat, stack
from faithful_ops.onnx.editing import Inserter, all_nodes, at_each, called_op, constant_of, static_size
from faithful_ops.onnx.graph import FLOAT, INT64, op
from faithful_ops.onnx.marks import ANY_ORDER
from faithful_ops.onnx.patterns import operand_of, sources
from faithful_ops.onnx.precision.rounding import MOVES
from faithful_ops.onnx.sizes import as_size, ints, shares
from faithful_ops.onnx.target import Fault

SERIAL_ITEMS = 3 * 2**16
"""The runtime's cost model brings in a second thread at 210,000 updated items."""
BAND_ITEMS = 2**18
"""A ScatterND copies its table, so a large table is taken in bands of rows that stay in cache."""
_ONE_STRIPE = 2**10
"""Under Fault.ALL_SCATTERS_RACE, a second thread comes in at about twice so many items."""
_MOST_SUMMED = 2**8
"""There, a Loop fails if it has more results to stack."""
_IS_SAFE = "faithful_ops.serial"


@dataclass(frozen=True)
class _Rows:
    """A flat ScatterND: `updates` [count, width] go to the rows `places` [count, 1] of `table` [height, width]."""

    table: ir.Value
    places: ir.Value
    updates: ir.Value
    count: ir.Value
    height: ir.Value
    width: ir.Value
    reduction: str

    @classmethod
    def of(cls, node: ir.Node) -> "_Rows":
        data, indices, updates = node.inputs
        shape, depth = op.Shape(data), op.Shape(indices, start=-1)
        indexed, rest = op.Slice(shape, [0], depth), op.Slice(shape, depth, op.Shape(shape))
        height, width = (as_size(op.ReduceProd(op.Concat(sizes, [1], axis=0))) for sizes in (indexed, rest))
        # GatherND numbers the rows, and wraps and checks the indices as ScatterND would.
        numbers = op.Reshape(op.Range(0, op.Squeeze(height), 1), indexed, allowzero=1)
        if indices is not None and indices.shape and indices.shape[-1] == 1 and target_is_slow_at("Gather"):
            places = op.Reshape(op.GatherElements(numbers, op.Reshape(indices, [-1])), [-1, 1])
        else:
            places = op.Reshape(op.GatherND(numbers, indices), [-1, 1])
        count = as_size(op.Shape(places, end=1))
        table, flat = (op.Reshape(x, ints(rows, width), allowzero=1) for x, rows in ((data, height), (updates, count)))
        return cls(table, places, flat, count, height, width, node.attributes.get_string("reduction", "none"))

    def by_items(self) -> ir.Value:
        places = op.Expand(self.places, ints(self.count, self.width))
        return op.ScatterElements(self.table, places, self.updates, reduction=self.reduction)

    def by_columns(self) -> ir.Value:
        """A CPU goes through one column at a time, so it is several times quicker if each lies in one piece."""
        table, places, updates = (op.Transpose(x, perm=[1, 0]) for x in (self.table, self.places, self.updates))
        places = op.Expand(places, ints(self.width, self.count))
        return op.Transpose(op.ScatterElements(table, places, updates, axis=1, reduction=self.reduction), perm=[1, 0])

    def _in_pieces(self, name: str, step: Callable[..., ir.Value], rows: ir.Value, *taken: ir.Value) -> ir.Value:
        """`rows`, after `step(rows, *pieces)` for each piece of `taken`, which have one item for each update."""
        piece = op.Max(op.Div([SERIAL_ITEMS], self.width), [1])

        def one_piece(turn: ir.Value, rows: ir.Value) -> ir.Value:
            end = op.Add(start := op.Mul(turn, piece), piece)
            return step(rows, *(op.Slice(x, start, end) for x in taken))

        return repeat(f"{name}_piece", op.Squeeze(shares(op.Shape(taken[0], end=1), piece)), one_piece, rows, FLOAT)

    def as_one_band(self, name: str) -> ir.Value:
        scatter = functools.partial(op.ScatterND, reduction=self.reduction)
        return self._in_pieces(f"{name}_whole", scatter, self.table, self.places, self.updates)

    def _finder(self, owners: ir.Value) -> Callable[[ir.Value], ir.Value]:
        """A function that gives the numbers of the updates that one of their `owners` has."""
        owners, numbers = op.Reshape(owners, [-1]), op.Range(0, op.Squeeze(self.count), 1)
        return lambda owner: op.Compress(numbers, op.Equal(owners, owner), axis=0)

    def by_bands(self, name: str, band: ir.Value, bands: ir.Value) -> ir.Value:
        flat = op.Reshape(self.places, [-1])  # Arithmetic is slow on a column.
        updates_of = self._finder(op.Div(flat, band))

        def one_band(turn: ir.Value) -> ir.Value:
            top = op.Mul(turn, band)

            def scatter(rows: ir.Value, some: ir.Value) -> ir.Value:
                places = op.Unsqueeze(op.Sub(op.GatherElements(flat, some), top), [1])
                return op.ScatterND(rows, places, op.Gather(self.updates, some), reduction=self.reduction)

            # A Loop stacks only results of one shape, so the last band is padded.
            rows = op.Slice(self.table, top, op.Add(top, band))
            rows = op.Pad(rows, op.Concat([0, 0], op.Sub(band, op.Shape(rows, end=1)), [0], axis=0))
            return self._in_pieces(name, scatter, rows, updates_of(turn))

        stacked = stack(f"{name}_band", op.Squeeze(bands), one_band, FLOAT)
        return op.Slice(op.Reshape(stacked, ints(-1, self.width)), [0], self.height)

    def by_sums(self, name: str) -> ir.Value:
        """Each row is summed with its own updates. Nothing is scattered, so no runtime's threads can meet."""
        updates_of = self._finder(self.places)

        def total(row: ir.Value, some: ir.Value) -> ir.Value:
            return op.ReduceSum(op.Concat(row, op.Gather(self.updates, some), axis=0), [0])

        def one_row(turn: ir.Value) -> ir.Value:
            return self._in_pieces(name, total, op.Gather(self.table, op.Reshape(turn, [1])), updates_of(turn))

        return stack(f"{name}_row", op.Squeeze(self.height), one_row, FLOAT)

    def are_distinct(self) -> ir.Value:
        places, zeros, ones = op.Reshape(self.places, [-1]), op.Expand(0, self.height), op.Expand(1, self.count)
        return op.Less(op.ReduceMax(op.ScatterElements(zeros, places, ones, reduction="add")), 2)


def _in_the_shape_of(node: ir.Node, flat: ir.Value) -> ir.Value:
    return op.Reshape(flat, op.Shape(node.inputs[0]), allowzero=1)


def _adds_to_few_rows(node: ir.Node) -> bool:
    """Whether a search of the places for each row of the table is known to cost no more than a scatter.

    Where every scatter races, it is the only way, whatever it costs.
    """
    table, indices = (None if x is None else x.shape for x in node.inputs[:2])
    if table is None or indices is None or not table.is_static() or not isinstance(depth := indices[-1], int):
        return False
    sizes = table.numpy()
    most = _MOST_SUMMED if target_suffers(Fault.ALL_SCATTERS_RACE) else min(16, math.prod(sizes[depth:]) // 8)
    return node.attributes.get_string("reduction") == "add" and 0 < math.prod(sizes[:depth]) <= most


def _without_races(node: ir.Node, name: str, may_be_small: bool) -> ir.Value:
    def plain() -> ir.Value:
        return op.ScatterND(*node.inputs, reduction=node.attributes.get_string("reduction"))

    def large() -> ir.Value:
        rows = _Rows.of(node)

        def repeated() -> ir.Value:
            bands = shares(rows.height, op.Max(op.Div([BAND_ITEMS], rows.width), [1]))
            banded = functools.partial(rows.by_bands, name, shares(rows.height, bands), bands)
            # Each band looks through all the places, which short rows do not repay.
            pays = op.LessOrEqual(op.Add(bands, 16), op.Mul(rows.width, 2))
            many = functools.partial(choose, f"{name}_bands", pays, banded, rows.by_columns, FLOAT)
            is_one = op.And(op.Equal(bands, 1), op.Greater(rows.width, 3))
            return _in_the_shape_of(node, choose(f"{name}_one", is_one, lambda: rows.as_one_band(name), many, FLOAT))

        if _adds_to_few_rows(node):
            return _in_the_shape_of(node, rows.by_sums(name))
        return choose(f"{name}_distinct", rows.are_distinct(), plain, repeated, FLOAT)

    if not may_be_small:
        return large()
    return choose(f"{name}_small", op.LessOrEqual(op.Size(node.inputs[2]), SERIAL_ITEMS), plain, large, FLOAT)


def _reducing_scatters(model: ir.Model, op_types: Collection[str] = ("ScatterND",)) -> list[ir.Node]:
    scatters = (node for node in all_nodes(model) if node.domain == "" and node.op_type in op_types)
    return [node for node in scatters if node.attributes.get_string("reduction", "none") != "none"]


def _element_type(value: ir.Value | None) -> ir.DataType | None:
    """A translation's inner values have no types yet. Those that lead to a scatter only move its data."""
    return next((x.dtype for x in sources(value, MOVES | {"CastLike"}) if x.dtype is not None), None)


def _row_indices(node: ir.Node) -> ir.Value | None:
    """For a ScatterElements whose indices are one column, spread over whole rows, that column."""
    data, indices, updates = node.inputs
    spread = operand_of(indices, "Expand")
    table, grid, source, column = (None if x is None else x.shape for x in (data, indices, updates, spread))
    if table is None or grid is None or column is None or len(grid) < 2 or grid.has_unknown_dim():
        return None
    on_rows = node.attributes.get_int("axis", 0) % len(grid) == 0 and source == grid and table[1:] == grid[1:]
    return spread if on_rows and list(column[1:]) == [1] * (len(grid) - 1) else None


@at_each("ScatterElements")
def scatter_whole_rows(node: ir.Node) -> None:
    """Turn `scatter_add(0, index.expand_as(rows), rows)`, as graph networks write it, into a ScatterND.

    A maximum or a minimum is turned too where it has a branch of its own, which no NaN enters.
    """
    reduction = node.attributes.get_string("reduction", "none")
    is_extreme = reduction in ("max", "min") or ANY_ORDER in node.meta
    if not (reduction == "add" or (is_extreme and branches_are_cheap())) or _element_type(node.inputs[0]) != FLOAT:
        return
    if (column := _row_indices(node)) is not None and not target_suffers(Fault.READING_BACK_WAITS):
        add = Inserter(node)
        shape = add("Concat", add("Shape", node.inputs[2], end=1), [1], axis=0)
        places = add("Expand", add("Reshape", add("Cast", column, to=INT64), [-1, 1]), shape)
        add.replace(add("ScatterND", node.inputs[0], places, node.inputs[2], reduction=reduction))


def scatter_by_items(model: ir.Model) -> None:
    """Use ScatterElements on a GPU, and for the types that a GPU's ScatterND cannot reduce: all but float32."""
    for node in _reducing_scatters(model):
        on_device = target_suffers(Fault.READING_BACK_WAITS)
        if on_device or _element_type(node.inputs[0]) != FLOAT:
            with (add := Inserter(node)).as_current():
                rows = _Rows.of(node)
                add.replace(_in_the_shape_of(node, rows.by_items() if on_device else rows.by_columns()))


def scatter_in_pieces(model: ir.Model) -> None:
    """Make the ScatterNDs that are left safe at any size. Each row still takes its updates in their order."""
    all_race = target_suffers(Fault.ALL_SCATTERS_RACE)
    for number, node in enumerate(_reducing_scatters(model)):
        items = static_size(node.inputs[2])
        if all_race:
            is_wanted = _adds_to_few_rows(node) and not _never_meets_itself(node)
        else:
            is_wanted = _IS_SAFE not in node.meta and (items is None or items > SERIAL_ITEMS)
        if is_wanted:
            with (add := Inserter(node, {_IS_SAFE: True})).as_current():
                add.replace(_without_races(node, f"scatter_{number}", may_be_small=items is None and not all_race))


def _never_meets_itself(node: ir.Node) -> bool:
    """Whether a scatter stays on one thread, or its indices are constants that do not repeat."""
    if (items := static_size(node.inputs[2])) is not None and items <= _ONE_STRIPE:
        return True
    indices = constant_of(node.inputs[1], most=2**24) if node.op_type == "ScatterND" else None
    rows = None if indices is None else indices.reshape(-1, indices.shape[-1])
    return rows is not None and bool((rows >= 0).all()) and len(np.unique(rows, axis=0)) == len(rows)


def refuse_racing_scatters(model: ir.Model) -> None:
    for node in _reducing_scatters(model, ("ScatterElements", "ScatterND")):
        if not _never_meets_itself(node):
            cause = f"this target can lose updates in a reducing scatter, unless it has at most {_ONE_STRIPE} items"
            way_out = "fix its size at so few, use `index_add` on at most 256 rows, or use another runtime"
            raise RefusedError(cause, way_out).at(called_op(node), None)
