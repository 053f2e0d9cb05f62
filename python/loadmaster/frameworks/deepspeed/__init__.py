"""DeepSpeed's ZeRO around a transformers model. Its pipelines and experts are built in user code, so not planned."""

from loadmaster.frameworks.framework import Framework, Rules
from loadmaster.records.recipe import Recipe

VERSIONS = (
    Framework(
        name="deepspeed",
        version="0.20",
        rules=Rules(
            tensor=False, sequence=False, context=False, expert=False, schedules=(), recompute=("none", "full")
        ),
        recipe=Recipe(grad_precision="bf16", fused_norm=False),
    ),
)
