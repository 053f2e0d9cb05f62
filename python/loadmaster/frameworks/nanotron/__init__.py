"""nanotron, with its 1F1B engine, as of commit 2411b02."""

from loadmaster.frameworks.framework import Framework, Rules
from loadmaster.records.recipe import Recipe

VERSIONS = (
    Framework(
        name="nanotron",
        version="0.4",
        rules=Rules(
            # Its config has both, but its Llama has no context parallelism, and ep above 1 fails to form its groups.
            context=False,
            expert=False,
            schedules=("1f1b", "gpipe"),
            zero=(1, 0),
            recompute=("none", "full"),
            least_micro_batches="stages-less-one",
            stage_split="by-size",
        ),
        recipe=Recipe(all_reduces_gradients=True),
    ),
)
