"""Scatters that add whole rows, for a target whose threads would lose some of a large ScatterND's updates.

ScatterElements cannot race, but it takes ten to a hundred times as long. A ScatterND that is small enough stays on one
thread, so a large one is cut into small ones wherever that pays.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.context import RefusedError, target_suffers
from faithful_ops.onnx.editing import Inserter, all_nodes, at_each, called_op, constant_of, static_size
from faithful_ops.onnx.target import Fault

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64

SERIAL_ITEMS = 3 * 2**16
"""The runtime's cost model brings in a second thread at 210,000 updated items."""
BAND_ITEMS = 2**18
"""A ScatterND copies its table, so a large table is taken in bands of rows that stay in cache."""
_ONE_STRIPE = 2**10
"""Under Fault.ALL_SCATTERS_RACE, a second thread comes in at about twice so many items."""
_MOST_SUMMED = 2**8
"""There, a Loop fails if it has more results to stack."""
_IS_SAFE = "faithful_ops.serial"
_Step = Callable[..., ir.Value]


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
    def of(cls, add: Inserter, node: ir.Node) -> "_Rows":
        data, indices, updates = node.inputs
        shape, depth = add("Shape", data), add("Shape", indices, start=-1)
        indexed, rest = add("Slice", shape, [0], depth), add("Slice", shape, depth, add("Shape", shape))
        height, width = (add("ReduceProd", add("Concat", sizes, [1], axis=0)) for sizes in (indexed, rest))
        # GatherND numbers the rows, and wraps and checks the indices as ScatterND would.
        numbers = add("Reshape", add("Range", 0, add("Squeeze", height), 1), indexed, allowzero=1)
        places = add("Reshape", add("GatherND", numbers, indices), [-1, 1])
        count = add("Shape", places, end=1)
        table, updates = (
            add("Reshape", x, add("Concat", rows, width, axis=0), allowzero=1)
            for x, rows in ((data, height), (updates, count))
        )
        return cls(table, places, updates, count, height, width, node.attributes.get_string("reduction", "none"))

    def by_items(self, add: Inserter) -> ir.Value:
        places = add("Expand", self.places, add("Concat", self.count, self.width, axis=0))
        return add("ScatterElements", self.table, places, self.updates, reduction=self.reduction)

    def by_columns(self, add: Inserter) -> ir.Value:
        """A CPU goes through one column at a time, so it is several times quicker if each lies in one piece."""
        table, places, updates = (add("Transpose", x, perm=[1, 0]) for x in (self.table, self.places, self.updates))
        places = add("Expand", places, add("Concat", self.width, self.count, axis=0))
        result = add("ScatterElements", table, places, updates, axis=1, reduction=self.reduction)
        return add("Transpose", result, perm=[1, 0])

    def band(self, add: Inserter) -> tuple[ir.Value, ir.Value]:
        """The rows in a band, and the number of bands."""
        bands = _shares(add, self.height, add("Max", add("Div", [BAND_ITEMS], self.width), [1]))
        return _shares(add, self.height, bands), bands

    def _in_pieces(self, add: Inserter, name: str, taken: ir.Value, step: _Step, rows: ir.Value) -> ir.Value:
        """`rows`, after `step(add, rows, numbers)` for each piece of the updates that are `taken`."""
        piece = add("Max", add("Div", [SERIAL_ITEMS], self.width), [1])

        def one_piece(add: Inserter, turn: ir.Value, rows: ir.Value) -> ir.Value:
            start = add("Mul", turn, piece)
            return step(add, rows, add("Slice", taken, start, add("Add", start, piece)))

        return add.loop(f"{name}_piece", _shares(add, add("Shape", taken), piece), one_piece, FLOAT, rows)

    def _finder(self, add: Inserter, owners: ir.Value) -> _Step:
        """A function that gives the numbers of the updates that one of their `owners` has."""
        owners, numbers = add("Reshape", owners, [-1]), add("Range", 0, add("Squeeze", self.count), 1)
        return lambda add, owner: add("Compress", numbers, add("Equal", owners, owner), axis=0)

    def by_bands(self, add: Inserter, name: str, band: ir.Value, bands: ir.Value) -> ir.Value:
        updates_of = self._finder(add, add("Div", self.places, band))

        def one_band(add: Inserter, turn: ir.Value) -> ir.Value:
            top = add("Mul", turn, band)

            def scatter(add: Inserter, rows: ir.Value, some: ir.Value) -> ir.Value:
                places, updates = add("Sub", add("Gather", self.places, some), top), add("Gather", self.updates, some)
                return add("ScatterND", rows, places, updates, reduction=self.reduction)

            # A Loop stacks only results of one shape, so the last band is padded.
            rows = add("Slice", self.table, top, add("Add", top, band))
            lacking = add("Sub", band, add("Shape", rows, end=1))
            rows = add("Pad", rows, add("Concat", [0, 0], lacking, [0], axis=0))
            return self._in_pieces(add, name, updates_of(add, turn), scatter, rows)

        stacked = add(
            "Reshape", add.loop(f"{name}_band", bands, one_band, FLOAT), add("Concat", [-1], self.width, axis=0)
        )
        return add("Slice", stacked, [0], self.height)

    def by_sums(self, add: Inserter, name: str) -> ir.Value:
        """Each row is summed with its own updates. Nothing is scattered, so no runtime's threads can meet."""
        updates_of = self._finder(add, self.places)

        def total(add: Inserter, row: ir.Value, some: ir.Value) -> ir.Value:
            return add("ReduceSum", add("Concat", row, add("Gather", self.updates, some), axis=0), [0])

        def one_row(add: Inserter, turn: ir.Value) -> ir.Value:
            row = add("Gather", self.table, add("Reshape", turn, [1]))
            return self._in_pieces(add, name, updates_of(add, turn), total, row)

        return add.loop(f"{name}_row", self.height, one_row, FLOAT)

    def are_distinct(self, add: Inserter) -> ir.Value:
        places = add("Reshape", self.places, [-1])
        zeros, ones = add("Expand", 0, self.height), add("Expand", 1, self.count)
        return add("Less", add("ReduceMax", add("ScatterElements", zeros, places, ones, reduction="add")), 2)


def _shares(add: Inserter, count: ir.Value, parts: ir.Value) -> ir.Value:
    """The quotient, rounded up."""
    return add("Div", add("Add", count, add("Sub", parts, [1])), parts)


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
    def plain(add: Inserter) -> ir.Value:
        return add("ScatterND", *node.inputs, **node.attributes)

    def large(add: Inserter) -> ir.Value:
        rows = _Rows.of(add, node)

        def shaped(add: Inserter, flat: ir.Value) -> ir.Value:
            return add("Reshape", flat, add("Shape", node.inputs[0]), allowzero=1)

        def repeated(add: Inserter) -> ir.Value:
            band, bands = rows.band(add)
            # Each band looks through all the places, which short rows do not repay.
            pays = add("LessOrEqual", add("Add", bands, 16), add("Mul", rows.width, 2))
            banded = functools.partial(rows.by_bands, name=name, band=band, bands=bands)
            return shaped(add, add.choose(f"{name}_bands", pays, banded, rows.by_columns, FLOAT))

        if _adds_to_few_rows(node):
            return shaped(add, rows.by_sums(add, name))
        return add.choose(f"{name}_distinct", rows.are_distinct(add), plain, repeated, FLOAT)

    add = Inserter(node, {_IS_SAFE: True})
    if not may_be_small:
        return large(add)
    is_small = add("LessOrEqual", add("Size", node.inputs[2]), SERIAL_ITEMS)
    return add.choose(f"{name}_small", is_small, plain, large, FLOAT)


def _reducing_scatters(model: ir.Model) -> list[ir.Node]:
    scatters = (node for node in all_nodes(model) if node.domain == "" and node.op_type == "ScatterND")
    return [node for node in scatters if node.attributes.get_string("reduction", "none") != "none"]


def _element_type(value: ir.Value | None) -> ir.DataType | None:
    """A translation's inner values have no types yet. Those that lead to a scatter only move its data."""
    while value is not None and value.dtype is None and (node := value.producer()) is not None:
        value = node.inputs[0]
    return None if value is None else value.dtype


def _row_indices(node: ir.Node) -> ir.Value | None:
    """For a ScatterElements whose indices are one column, spread over whole rows, that column."""
    data, indices, updates = node.inputs
    spread = None if indices is None else indices.producer()
    if spread is None or spread.op_type != "Expand":
        return None
    table, grid, source, column = (None if x is None else x.shape for x in (data, indices, updates, spread.inputs[0]))
    if table is None or grid is None or column is None or len(grid) < 2 or grid.has_unknown_dim():
        return None
    on_rows = node.attributes.get_int("axis", 0) % len(grid) == 0 and source == grid and table[1:] == grid[1:]
    return spread.inputs[0] if on_rows and list(column[1:]) == [1] * (len(grid) - 1) else None


@at_each("ScatterElements")
def scatter_whole_rows(node: ir.Node) -> None:
    """Turn `scatter_add(0, index.expand_as(rows), rows)`, as graph networks write it, into a ScatterND."""
    if node.attributes.get_string("reduction") != "add" or _element_type(node.inputs[0]) != FLOAT:
        return
    if (column := _row_indices(node)) is not None and not target_suffers(Fault.READING_BACK_WAITS):
        add = Inserter(node)
        shape = add("Concat", add("Shape", node.inputs[2], end=1), [1], axis=0)
        places = add("Expand", add("Reshape", add("Cast", column, to=INT64), [-1, 1]), shape)
        add.replace(add("ScatterND", node.inputs[0], places, node.inputs[2], reduction="add"))


def scatter_by_items(model: ir.Model) -> None:
    """Use ScatterElements on a GPU, and for the types that a GPU's ScatterND cannot reduce: all but float32."""
    for node in _reducing_scatters(model):
        on_device = target_suffers(Fault.READING_BACK_WAITS)
        if on_device or _element_type(node.inputs[0]) != FLOAT:
            rows = _Rows.of(add := Inserter(node), node)
            flat = rows.by_items(add) if on_device else rows.by_columns(add)
            add.replace(add("Reshape", flat, add("Shape", node.inputs[0]), allowzero=1))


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
            may_be_small = items is None and not all_race
            Inserter(node).replace(_without_races(node, f"scatter_{number}", may_be_small))


def _never_meets_itself(node: ir.Node) -> bool:
    """Whether a scatter stays on one thread, or its indices are constants that do not repeat."""
    if (items := static_size(node.inputs[2])) is not None and items <= _ONE_STRIPE:
        return True
    indices = constant_of(node.inputs[1], most=2**24) if node.op_type == "ScatterND" else None
    rows = None if indices is None else indices.reshape(-1, indices.shape[-1])
    return rows is not None and bool((rows >= 0).all()) and len(np.unique(rows, axis=0)) == len(rows)


def refuse_racing_scatters(model: ir.Model) -> None:
    for node in all_nodes(model):
        is_scatter = node.domain == "" and node.op_type in ("ScatterElements", "ScatterND")
        if is_scatter and node.attributes.get_string("reduction", "none") != "none" and not _never_meets_itself(node):
            cause = f"this target can lose updates in a reducing scatter, unless it has at most {_ONE_STRIPE} items"
            way_out = "fix its size at so few, use `index_add` on at most 256 rows, or use another runtime"
            raise RefusedError(cause, way_out).at(called_op(node), None)
