"""torchtitan, with `torch.compile`."""

from msgspec.structs import replace

from loadmaster.hardware.gpu import Gpu
from loadmaster.models import Model
from loadmaster.training.frameworks.framework import Constraints, Framework
from loadmaster.training.runtime import RuntimeConfig

LOSS_CHUNKS = 8
"""As in `rust/core/src/training/cost/block.rs`."""
DEEPSEEK_FAMILIES = ("deepseek_v2", "deepseek_v3", "kimi_k2")
"""Those that its `deepseek_v3` package builds, which alone has multi-token prediction."""


def _narrowed(constraints: Constraints, gpu: Gpu, model: Model, runtime: RuntimeConfig, seq_len: int) -> Constraints:
    """Each context rank cuts its part of a row into equal chunks for the loss. AMD's flash3 takes only whole rows."""
    whole_rows = runtime.attention == "flash3" and gpu.architecture.startswith("cdna")
    if runtime.offload != "none":
        # A pipeline keeps its weights gathered, and so on the GPU.
        constraints = replace(constraints, zero=(3,), schedules=())
    if model.family not in DEEPSEEK_FAMILIES or runtime.loss == "chunked":
        constraints = replace(constraints, trains_mtp="never")
    return replace(constraints, context=not whole_rows, loss_pieces=LOSS_CHUNKS if runtime.loss == "chunked" else 1)


_CURRENT = Framework(
    name="torchtitan",
    version="0.3",
    constraints=Constraints(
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
        context_needs_zero=True,
        trains_mtp="without-pp-and-cp",
    ),
    runtime=RuntimeConfig(
        loss="chunked",
        selective="operators",
        fused_pointwise=True,
        cast_on_gather=True,
        holds_gathered_inputs=True,
        always_sums_replicas=True,
    ),
    offloads=("parameters",),
    packing="own-loader",
    narrowed=_narrowed,
)

VERSIONS = (_CURRENT,)
