"""The sums of ragged bags, for a target on which a branch or a Loop is cheap.

The file takes the cheapest way for the sizes that it is given: one short bag is one ReduceSum, bags that fit in cache
are padded to one length, and the others are summed tile by tile.
"""

import onnx_ir as ir

from faithful_ops.ops.building.control_flow import choose
from faithful_ops.ops.building.graph import INT64, arange, cast, const, ints, op, reshape, size
from faithful_ops.ops.building.products import product
from faithful_ops.ops.embedding_bag.bags import MEAN, NO_PADDING, OFFSETS_RULE, RUN, Bags, divided, longest, reduced
from faithful_ops.ops.embedding_bag.tiles import ZERO_ROW, Gathered, by_tiles

_STAGE = RUN // 2
_MANY = 64
"""With fewer results than threads, a ReduceSum over a middle axis may add in another order."""


def _only_bag(gathered: Gathered) -> ir.Value:
    request, rows = gathered.request, gathered.rows
    total = op.ReduceSum(rows if gathered.weights is None else op.Mul(rows, op.Unsqueeze(gathered.weights(), [1])), [0])
    if request.mode == MEAN:
        total = divided(total, ints(request.total), request.table.compute_type)
    # There is one offset or none. Picking the row by it gives that many results, and fails unless it is 0.
    result = op.Gather(total, op.Abs(cast(request.offsets, INT64)))
    result.producer().name = OFFSETS_RULE
    return result


def _positions(starts: ir.Value, lengths: ir.Value, slots: ir.Value) -> ir.Value:
    """Where each bag's item in each slot is. A slot that a bag does not need reads the row of zeros."""
    return op.Where(op.Less(slots, lengths), op.Add(starts, slots), const(ZERO_ROW))


class _Adder:
    """The ways to sum some bags that are padded to `width`."""

    def __init__(self, gathered: Gathered) -> None:
        self.rows, self.dim, self.dtype = gathered.rows, gathered.request.dim, gathered.request.table.compute_type
        self.weights = None if gathered.weights is None else gathered.weights()

    def _terms(self, positions: ir.Value) -> ir.Value:
        rows = op.Gather(self.rows, positions)
        return rows if self.weights is None else op.Mul(rows, op.Unsqueeze(op.Gather(self.weights, positions), [2]))

    def of_few(self, bags: Bags, width: ir.Value) -> ir.Value:
        """Over the first axis ReduceSum is slower, but the order of its terms never depends on the threads."""
        slots = op.Unsqueeze(arange(width), [1])
        return reduced(op.ReduceSum, self._terms(_positions(bags.starts, bags.lengths, slots)), 0)

    def of_many(self, bags: Bags, width: ir.Value, by_product: bool = False) -> ir.Value:
        positions = _positions(op.Unsqueeze(bags.starts, [1]), op.Unsqueeze(bags.lengths, [1]), arange(width))
        if self.weights is None or not by_product:
            return reduced(op.ReduceSum, self._terms(positions), 1)
        # Gather makes a call for each item that it copies, which GatherElements does not.
        factors = reshape(op.GatherElements(self.weights, op.Reshape(positions, [-1])), -1, 1, width)
        return op.Squeeze(product(factors, op.Gather(self.rows, positions), self.dtype), [1])

    def in_stages(self, bags: Bags, width: ir.Value) -> ir.Value:
        """Few or long bags are cut into many runs, as groups x runs, so that no one sum has over 128 terms or so."""
        count, stage = ints(size(bags.starts, 0)), const([_STAGE])
        all_runs = op.Max(_shares(width, stage), _shares(const([_MANY]), count))
        runs = _shares(all_runs, groups := _shares(all_runs, stage))
        run = _shares(width, all_runs := op.Mul(groups, runs))
        before = op.Unsqueeze(op.Mul(arange(all_runs), run), [1])
        starts, lengths = (op.Reshape(x, [-1]) for x in (op.Add(bags.starts, before), op.Sub(bags.lengths, before)))
        parts = reshape(self.of_many(Bags(starts, lengths), run, by_product=True), runs, groups, count, self.dim)
        return reduced(op.ReduceSum, reduced(op.ReduceSum, parts, 0), 0)

    def of_tile(self, bags: Bags, width: ir.Value) -> ir.Value:
        is_plain = op.And(op.GreaterOrEqual(size(bags.starts, 0), const([_MANY])), op.LessOrEqual(width, const([RUN])))
        plain, staged = lambda: self.of_many(bags, width, by_product=True), lambda: self.in_stages(bags, width)
        return choose("bag_plain", is_plain, plain, staged, self.dtype)


def _shares(count: ir.Value, parts: ir.Value) -> ir.Value:
    """The quotient, rounded up."""
    return op.Div(op.Add(count, op.Sub(parts, const([1]))), parts)


def _several_bags(gathered: Gathered) -> ir.Value:
    bags, adder = gathered.bags(), _Adder(gathered)
    width = longest(bags.lengths, 1)

    def of_more() -> ir.Value:
        is_one_tile = op.And(gathered.fits_in_cache(bags, width), op.LessOrEqual(width, const([RUN])))
        is_one_tile = op.And(is_one_tile, op.GreaterOrEqual(size(bags.lengths, 0), const([_MANY])))
        at_once, in_tiles = lambda: adder.of_many(bags, width), lambda: by_tiles(gathered, bags, adder.of_tile)
        return choose("bag_tiles", is_one_tile, at_once, in_tiles, adder.dtype)

    # True for fewer than 64 bags of at most RUN rows.
    are_few = op.LessOrEqual(
        op.Max(op.Mul(op.Add(size(bags.lengths, 0), const([1])), const([RUN // _MANY])), width), const([RUN])
    )
    sums = choose("bag_few", are_few, lambda: adder.of_few(bags, width), of_more, adder.dtype)
    return divided(sums, bags.lengths, adder.dtype) if gathered.request.mode == MEAN else sums


def bag_sums(gathered: Gathered) -> ir.Value:
    """[bags, dim]: the sums, or the means."""
    request = gathered.request
    count, total = size(request.offsets, 0), request.total
    if request.padding_idx != NO_PADDING or request.include_last_offset:
        return _several_bags(gathered)
    if isinstance(count, int) and (count > 1 or isinstance(total, int)):
        return (
            _only_bag(gathered) if count <= 1 and isinstance(total, int) and total <= RUN else _several_bags(gathered)
        )
    # True for one bag of at most RUN rows, and for no bag with few enough indices.
    is_one = op.Less(op.Add(op.Mul(ints(count), const([RUN + 1])), ints(total)), const([2 * RUN + 2]))
    dtype = request.table.compute_type
    return choose("bag_one", is_one, lambda: _only_bag(gathered), lambda: _several_bags(gathered), dtype)
