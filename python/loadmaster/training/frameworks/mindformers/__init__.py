"""MindFormers, as of its source of July 2026."""

from msgspec.structs import replace

from loadmaster.training.frameworks.framework import Constraints, Framework
from loadmaster.training.runtime import RuntimeConfig

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

VERSIONS = (
    Framework(
        name="mindformers",
        version="2026.7",
        constraints=Constraints(
            zero=(1, 0),
            # Its select_recompute repeats the activation function, which is not what `selective` is priced as.
            recompute=("none", "full"),
            recompute_counts="per-slot",
            splits_experts=False,
            experts_over_context=False,
            experts_need_sequence=True,
            least_micro_batches="stages",
            stage_split="empty-ends",
            slots_for_the_ends=False,
        ),
        # Its legacy models cannot fuse the rotary embedding, and the configs that it ships for the others do not.
        runtime=RuntimeConfig(),
        exported=lambda runtime, gpu, model: replace(runtime, attention_without_flash="plain"),
    ),
)
