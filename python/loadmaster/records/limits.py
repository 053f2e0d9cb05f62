"""The largest training inputs: far above real use, and small enough that no product of them overflows."""

SEQ_LEN = 2**26
GLOBAL_BATCH = 2**26
SLOTS = 4096
"""Stages times chunks."""
TOKENS = 10**18
CANDIDATES = 1000
EXPERT_IMBALANCE = 100
_DEGREE = 2**20

LAYOUT = {
    **dict.fromkeys(("dp", "tp", "cp", "ep", "expert_tp", "dp_shard"), _DEGREE),
    "pp": 512,
    "vpp": 512,
    "micro_batch": GLOBAL_BATCH,
    "zero": 3,
}
"""The whole-number fields of a layout."""
