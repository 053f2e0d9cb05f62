"""The `Trainer` of transformers on Accelerate's FSDP2. The version is Accelerate's, since the rules are."""

from loadmaster.frameworks.framework import Framework, Rules
from loadmaster.records.recipe import Recipe

VERSIONS = (
    Framework(
        name="transformers",
        version="1.16",
        rules=Rules(
            sequence=False,
            expert=False,
            # Its tensor parallelism leaves routed experts whole. Without sequence parallelism, this rules `tp` out.
            experts_need_sequence=True,
            schedules=(),
            zero=(3, 2, 0),
            hybrid_from_zero=2,
            replicates_with_tensor=False,
            recompute=("none", "full"),
        ),
        recipe=Recipe(fused_norm=False, cast_on_gather=True, stops_recompute_early=True, gathers_logits=True),
    ),
)
