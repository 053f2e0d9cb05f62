"""The largest inputs: far above real use, and small enough that no product of them overflows."""

SEQ_LEN = 2**26
GLOBAL_BATCH = 2**26
VIRTUAL_STAGES = 4096
"""Stages times chunks."""
TOKENS = 10**18
GPU_TYPES = 4
"""In a training cluster."""
GPU_GROUPS = 1000
"""In any cluster, as it is written."""
SIZED_TYPES = 64
CANDIDATES = 1000
EXPERT_SPREADS = 4096
"""The allowed values of `ep` times those of `expert_tp`."""
RUNS = 20_000
TRACED_PASSES = 1_000_000
STAGES = 512
"""And chunks on each."""
DEGREE = 2**20
"""Of any other kind of parallelism."""

SAMPLES = 2**31 - 1
SAMPLE_TOKENS = 2**31 - 1
"""Tokens in a sample or a row. Offsets into a row are 32-bit in every attention kernel."""
RANKS = 2**20
BINS = 2**20
"""Rows in a step or a round, on all ranks; and micro-batches that are asked for."""
ITERATED = 10**7
"""Entries of an iterator, which has no length to ask for and may have no end."""
WINDOWS = 4096
"""Sliding windows in a cost model: one for each layer of the deepest model."""
COST = 1e150
"""Any number of costs up to this can be summed, and the sums multiplied."""
BUDGETS = 64
PADDED_TOKENS = 2**22
"""Tokens in a row with a padding cost, which is worked out for every amount of padding."""
CONTEXT_SAMPLES = 2**16
"""In a step of context groups."""
CONTEXT_RANKS = 2**16
UNITS = 2**48
SPEEDS = (1e-50, 1e50)

EXPERT_SLOTS = 4096
"""In a layer."""
EXPERT_TABLE = 2**19
"""Slots in all layers."""
EXPERT_NODES = 256
REPLICA_WIDTH = 1024
"""Each of `tp`, `pp`, `dp` and `ep` in inference."""
PINNED_REPLICAS = 10_000
"""The product of the numbers of values that a replica's fields are limited to."""
REQUESTS = 10**9

BYTES = 2**60 - 1
"""Of a checkpoint, and of a machine's memory."""
MACHINE_GPUS = 64
LINE = 1000
"""Characters in a machine's warning, or in the setting of one of its variables."""
