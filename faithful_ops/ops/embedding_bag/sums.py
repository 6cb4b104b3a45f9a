"""The sums of ragged bags, for a target on which a branch or a Loop is cheap.

The file takes the cheapest way for the sizes that it is given: one bag is summed where it lies, bags that fit in cache
are padded to one length, and the others are summed tile by tile.
"""

import onnx_ir as ir

from faithful_ops.onnx.checks import named
from faithful_ops.onnx.control_flow import choose
from faithful_ops.onnx.graph import INT64, cast, const, op
from faithful_ops.onnx.products import product
from faithful_ops.onnx.sizes import Size, arange, cut, ints, pad_end, reshape, shares, size
from faithful_ops.ops.embedding_bag.bags import MEAN, NO_PADDING, OFFSETS_RULE, RUN, Bags, divided, longest, reduced
from faithful_ops.ops.embedding_bag.tiles import ZERO_ROW, Gathered, by_length, in_order

_STAGE = RUN // 2
_MANY = 64
"""With fewer results than threads, a ReduceSum over a middle axis may add in another order."""
_IN_RUNS = _MANY * _STAGE
"""So many rows can be summed as _MANY runs. That takes far fewer nodes than sorted tiles."""
_ABREAST = 8
"""ReduceSum pays for each index of its first axis, so a tile of very many bags has at least this many side by side."""


def _only_bag(gathered: Gathered) -> ir.Value:
    request, rows = gathered.request, gathered.rows
    terms = rows if gathered.weights is None else op.Mul(rows, op.Unsqueeze(gathered.weights(), [1]))

    def in_runs() -> ir.Value:
        # There is one more row than there are indices: that of zeros.
        slots = op.Add(ints(request.total), const([_MANY]))
        missing = op.Sub(const([_MANY - 1]), op.Mod(slots, const([_MANY])))
        runs = reshape(pad_end(terms, 0, missing), _MANY, op.Div(slots, const([_MANY])), request.dim)
        return op.ReduceSum(reduced(op.ReduceSum, runs, 1), [0])

    if isinstance(request.total, int):
        total = op.ReduceSum(terms, [0]) if request.total <= RUN else in_runs()
    else:
        is_short = op.LessOrEqual(ints(request.total), const([RUN]))
        total = choose("bag_short", is_short, lambda: op.ReduceSum(terms, [0]), in_runs, request.table.compute_type)
    if request.mode == MEAN:
        total = divided(total, ints(request.total), request.table.compute_type)
    # A size of 0 keeps the axis as it is, so this fails unless the one offset is 0.
    return named(op.Reshape(total, op.Mul(cut(cast(request.offsets, INT64), 0, 0, 1), const([2, 0]))), OFFSETS_RULE)


def _positions(bags: Bags, slots: ir.Value) -> ir.Value:
    """Where each bag's item in each slot is. A slot that a bag does not need reads the row of zeros."""
    # This is several times quicker than a Where.
    return op.Mul(op.Add(bags.starts, slots), op.Cast(op.Less(slots, bags.lengths), to=INT64))


class _Adder:
    """The ways to sum some bags that are padded to `width`."""

    def __init__(self, gathered: Gathered) -> None:
        self.rows, self.dim, self.dtype = gathered.rows, gathered.request.dim, gathered.request.table.compute_type
        self.gathered, self.weights = gathered, None if gathered.weights is None else gathered.weights()

    def _sums(self, positions: ir.Value, axis: int) -> ir.Value:
        terms = op.Gather(self.rows, positions)
        if self.weights is not None:
            terms = op.Mul(terms, op.Unsqueeze(op.Gather(self.weights, positions), [-1]))
        return reduced(op.ReduceSum, terms, axis)

    def _products(self, positions: ir.Value, shape: ir.Value) -> ir.Value:
        """[bags, 1, dim]: the weighted sums, for positions of [bags, width]. `shape` is [-1, 1, width]."""
        # Gather makes a call for each item that it copies, which GatherElements does not.
        factors = op.Reshape(op.GatherElements(self.weights, op.Reshape(positions, [-1])), shape)
        return product(factors, op.Gather(self.rows, positions), self.dtype)

    def of_few(self, bags: Bags, width: ir.Value) -> ir.Value:
        """Over the first axis ReduceSum is slower, but the order of its terms never depends on the threads."""
        slots = op.Unsqueeze(arange(width), [1])
        # For so few slots, a Where is one node less than `_positions`.
        return self._sums(op.Where(op.Less(slots, bags.lengths), op.Add(bags.starts, slots), const(ZERO_ROW)), 0)

    def of_few_long(self, bags: Bags, width: ir.Value) -> ir.Value:
        """`in_stages` in half the nodes, for bags that _MANY runs can hold."""
        run = shares(width, const([_MANY]))
        slots = op.Reshape(arange(op.Mul(run, const([_MANY]))), [_MANY, 1, -1])
        return reduced(op.ReduceSum, self._sums(_positions(bags.shaped(const([-1, 1])), slots), 2), 0)

    def of_many(self, bags: Bags, width: ir.Value, by_product: bool = False) -> ir.Value:
        positions = _positions(bags.shaped(const([-1, 1])), arange(width))
        if self.weights is None or not by_product:
            return self._sums(positions, 1)
        return op.Squeeze(self._products(positions, ints(-1, 1, width)), [1])

    def of_even(self, bags: Bags, width: ir.Value) -> ir.Value:
        each, slots = self.gathered.bags_per_tile(bags, width, _MANY), arange(width)
        if self.weights is not None:
            layout, shape = const([-1, 1]), ints(-1, 1, width)
            return in_order(self.gathered, bags, each, layout, lambda x: self._products(_positions(x, slots), shape))
        abreast = op.Where(op.Less(each, const([_MANY * _ABREAST])), const([1]), op.Div(each, const([_MANY])))
        each, layout, column = op.Mul(shares(each, abreast), abreast), ints(-1, 1, abreast), op.Unsqueeze(slots, [1])
        return in_order(self.gathered, bags, each, layout, lambda x: self._sums(_positions(x, column), 1))

    def in_stages(self, bags: Bags, width: ir.Value) -> ir.Value:
        """Few or long bags are cut into many runs, as groups x runs, so that no one sum has over 128 terms or so."""
        count, stage = ints(size(bags.starts, 0)), const([_STAGE])
        all_runs = op.Max(shares(width, stage), shares(const([_MANY]), count))
        runs = shares(all_runs, groups := shares(all_runs, stage))
        run = shares(width, all_runs := op.Mul(groups, runs))
        before = op.Unsqueeze(op.Mul(arange(all_runs), run), [1])
        starts, lengths = (op.Reshape(x, [-1]) for x in (op.Add(bags.starts, before), op.Sub(bags.lengths, before)))
        parts = reshape(self.of_many(Bags(starts, lengths), run, by_product=True), runs, groups, count, self.dim)
        return reduced(op.ReduceSum, reduced(op.ReduceSum, parts, 0), 0)

    def of_tile(self, bags: Bags, width: ir.Value) -> ir.Value:
        is_plain = op.And(op.GreaterOrEqual(size(bags.starts, 0), const([_MANY])), op.LessOrEqual(width, const([RUN])))
        plain, staged = lambda: self.of_many(bags, width, by_product=True), lambda: self.in_stages(bags, width)
        return choose("bag_plain", is_plain, plain, staged, self.dtype)


def _several_bags(gathered: Gathered, count: Size) -> ir.Value:
    """`count` is the number of offsets."""
    bags, adder = gathered.bags(), _Adder(gathered)
    width = longest(bags.lengths, 1)

    def of_more() -> ir.Value:
        # The bags are not few, so if all are short there are at least _MANY.
        are_short = op.LessOrEqual(width, const([RUN]))

        def in_tiles() -> ir.Value:
            even, uneven = lambda: adder.of_even(bags, width), lambda: by_length(gathered, bags, adder.of_tile)
            are_even = op.And(gathered.are_even(bags, width), gathered.fits_in_cache(_MANY, width))
            return choose("bag_even", op.And(are_short, are_even), even, uneven, adder.dtype)

        # So many bags that they can go abreast are quicker in tiles, even if they fit in one.
        is_small = op.And(gathered.fits_in_cache(count, width), op.Less(ints(count), const([_MANY * _ABREAST])))
        at_once = op.And(are_short, is_small)
        return choose("bag_tiles", at_once, lambda: adder.of_many(bags, width), in_tiles, adder.dtype)

    def of_long_or_more() -> ir.Value:
        most = op.Min(op.Mul(ints(gathered.tile_rows()), const([2])), const([_IN_RUNS]))
        are_few = op.And(op.Greater(width, const([RUN])), op.LessOrEqual(op.Mul(ints(count), width), most))
        return choose("bag_few_long", are_few, lambda: adder.of_few_long(bags, width), of_more, adder.dtype)

    # True for at most _MANY offsets, and bags of at most RUN rows.
    are_few = op.LessOrEqual(op.Max(op.Mul(ints(count), const([RUN // _MANY])), width), const([RUN]))
    sums = choose("bag_few", are_few, lambda: adder.of_few(bags, width), of_long_or_more, adder.dtype)
    return divided(sums, bags.lengths, adder.dtype) if gathered.request.mode == MEAN else sums


def bag_sums(gathered: Gathered) -> ir.Value:
    """[bags, dim]: the sums, or the means."""
    request = gathered.request
    count, total = size(request.offsets, 0), request.total
    if request.padding_idx != NO_PADDING or request.include_last_offset:
        return _several_bags(gathered, count)
    if isinstance(count, int) and (count != 1 or isinstance(total, int)):
        fits = isinstance(total, int) and total <= _IN_RUNS
        return _only_bag(gathered) if count == 1 and fits else _several_bags(gathered, count)
    # True for one bag of at most _IN_RUNS rows.
    is_one = op.Equal(op.Where(op.Greater(ints(total), const([_IN_RUNS])), const([0]), ints(count)), const([1]))
    dtype = request.table.compute_type
    return choose("bag_one", is_one, lambda: _only_bag(gathered), lambda: _several_bags(gathered, count), dtype)
