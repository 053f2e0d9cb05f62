"""DeepSpeed's ZeRO around a transformers model. Its pipelines and experts are built in user code, so not planned."""

from msgspec.structs import replace

from loadmaster.hardware.gpu import Gpu
from loadmaster.models import Model
from loadmaster.training.frameworks.framework import Constraints, Framework
from loadmaster.training.frameworks.transformers import with_its_kernels
from loadmaster.training.runtime import RuntimeConfig


def _narrowed(constraints: Constraints, gpu: Gpu, model: Model, runtime: RuntimeConfig, seq_len: int) -> Constraints:
    """Without ZeRO, gradients stay in the working format. A quantized model cannot be loaded in shards."""
    stages = {"none": constraints.zero, "optimizer": (2, 3), "parameters": (3,)}[runtime.offload]
    least = int(runtime.grad_precision == "fp32" != runtime.precision)
    most = 3 if runtime.quantization == "none" else 2
    return replace(constraints, zero=tuple(stage for stage in stages if least <= stage <= most))


VERSIONS = (
    Framework(
        name="deepspeed",
        version="0.20",
        constraints=Constraints(
            tensor=False,
            sequence=False,
            context=False,
            expert=False,
            schedules=(),
            recompute=("none", "full"),
            trains_mtp="never",
        ),
        runtime=RuntimeConfig(grad_precision="bf16", fused_norm=False, overlap_dp_needs_zero=True),
        freezes=True,
        optimizers=("sgd",),
        offloads=("optimizer", "parameters"),
        packing="sampler",
        narrowed=_narrowed,
        exported=with_its_kernels,
    ),
)
