"""nanotron, with its 1F1B engine, as of commit 2411b02."""

from msgspec.structs import replace

from loadmaster.hardware.gpu import Gpu
from loadmaster.models import Model
from loadmaster.training.frameworks.features import filled_window
from loadmaster.training.frameworks.framework import Constraints, Framework
from loadmaster.training.runtime import RuntimeConfig


def biases(model: Model) -> int:
    """The vector parameters of a layer, beyond a Llama's two norms."""
    return model.layers[0].vector_parameters - 2 * model.hidden


def has_qkv_biases(model: Model) -> bool:
    """Whether those are the biases of queries, keys and values, and no others."""
    attention = model.layers[0].attention
    return biases(model) == (attention.heads + 2 * attention.kv_heads) * attention.head_dim


def needs_qwen2(model: Model, seq_len: int) -> bool:
    """Its Llama has neither those biases nor a window."""
    return has_qkv_biases(model) or filled_window(model.layers[0], seq_len) is not None


def _narrowed(constraints: Constraints, gpu: Gpu, model: Model, runtime: RuntimeConfig, seq_len: int) -> Constraints:
    """Its Qwen2 does not run in a pipeline. The hook that reduces fp32 gradients raises NotImplementedError under ZeRO
    (`optim/gradient_accumulator.py`), and `trainer.py` uses it whenever there are several replicas."""
    if runtime.grad_precision == "fp32":
        constraints = replace(constraints, zero=(0, 1), zero_needs_one_replica=True)
    return replace(constraints, schedules=()) if needs_qwen2(model, seq_len) else constraints


VERSIONS = (
    Framework(
        name="nanotron",
        version="0.4",
        constraints=Constraints(
            # Its config has both, but its Llama has no context parallelism, and ep above 1 fails to form its groups.
            context=False,
            expert=False,
            schedules=("1f1b", "gpipe"),
            zero=(1, 0),
            recompute=("none", "full"),
            least_micro_batches="stages-less-one",
            stage_split="by-size",
            trains_mtp="never",
        ),
        runtime=RuntimeConfig(all_reduces_gradients=True),
        narrowed=_narrowed,
    ),
)
