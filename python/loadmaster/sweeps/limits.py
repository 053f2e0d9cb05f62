"""The largest sweeps."""

POINTS = 10**9
LISTED = 100_000
"""Values of an axis that are written out: a list, a range of fractions, or the rows of the points."""
MULTIPLES = 1000
"""Values of a range with `times`. Each is exact, and so has more digits than the one before."""
KEYS = 64
"""In `fixed`, in `grid`, and among the columns of the points."""
COLUMNS = 256
"""Of a saved table."""
LINE_BYTES = 2**20
"""Of a saved table."""
LOADS = 10_000
"""Different values of one input, such as a workflow with its settings. All are in memory at once."""
WORKERS = 2**16
