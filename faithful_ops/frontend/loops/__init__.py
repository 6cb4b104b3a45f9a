"""Rolling `for t in range(n)` over a free size into a Scan.

The body runs twice outside the graph, with an index that is no number. If the second pass repeats the first, and leaves
Python's variables as the first did, so would every later one. Its calls then become the step of torch's `scan`.
Anything else fails the trace, which starts again with the loop unrolled.
"""
