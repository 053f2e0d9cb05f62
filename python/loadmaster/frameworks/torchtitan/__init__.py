"""torchtitan, with `torch.compile`."""

from loadmaster.frameworks.framework import Framework, Rules
from loadmaster.records.recipe import Recipe

_CURRENT = Framework(
    name="torchtitan",
    version="0.3",
    rules=Rules(
        schedules=("1f1b", "interleaved", "gpipe"),
        # FSDP that reshards after the forward pass, FSDP that does not, and plain replication.
        zero=(3, 2, 0),
        hybrid_from_zero=2,
        experts_within_shards=True,
        experts_need_sequence=True,
        tied_with_pipeline=False,
        least_micro_batches="stages",
        rounds="equal",
        # Each slot has an optimizer of its own, which refuses a slot without parameters.
        stage_split="empty-ends",
    ),
    recipe=Recipe(
        loss="chunked",
        selective="operators",
        fused_pointwise=True,
        cast_on_gather=True,
        holds_gathered_inputs=True,
        always_sums_replicas=True,
    ),
)

VERSIONS = (_CURRENT,)
