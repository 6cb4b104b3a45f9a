"""The marks that kernels leave on their nodes for the passes, and the limits that both check."""

NEVER_EMPTY = "faithful_ops.never_empty"
"""A key in a reduction's `meta`: its kernel knows that the axis has an item, though no shape says so."""
ANY_ORDER = "faithful_ops.any_order"
"""A key in the `meta` of a scatter that overwrites: of the updates to one place, any may win."""
PRODUCT_MARK = "faithful_ops.product"
"""The key in a node's metadata that marks a product as ours, or a Cast as that of its factor to float64."""
CHECK_MARK = "faithful_ops.check"
"""The key in the metadata of a node that is there to fail on bad input, so that no optimiser may replace it."""
LARGEST_INT32, LARGEST_WHOLE_FLOAT32 = 2.0**31, 2.0**24
NARROW_INTEGERS_RULE = "for this target, an integer must stay under 2^31, and a sum of integers under 2^24"
