"""What a plan takes for granted, in words."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from loadmaster.hardware.cluster import Cluster, GpuGroup
from loadmaster.models import guess_in_words
from loadmaster.training.calibration import Calibration, runs_in_words
from loadmaster.training.constants import defaults
from loadmaster.training.estimate import SAFE_MARGIN, TrainingEstimate
from loadmaster.training.frameworks.framework import has_recurrent, has_windows, special_layers
from loadmaster.training.job import MARGINS, Job, unmeasured
from loadmaster.training.settings import OPTIMIZERS, attention_on, tuning_in_words
from loadmaster.units import format_bytes, format_count, format_rate, shown

_MEASURED_LAYERS = ("gated DeltaNet layers", "Mamba-2 layers", "layers of one part", "latent experts")
_BY_LAYOUT = ("dispatcher", "overlap_ep", "cuda_graphs")
# Only six of the measured runs have longer sequences.
_WELL_MEASURED_SEQ_LEN = 131_072
_STALE = "the calibration was made for other defaults: calibrate again"
_MIXED = "no prediction for mixed GPUs has been checked against a measured run yet"
_PACKED = "no measured run covers packed samples"


def assumptions(job: Job, best: TrainingEstimate, *, has_headroom: bool) -> tuple[str, ...]:
    """One line for each thing that moves the answer, then one for each gap in the evidence."""
    margin = () if has_headroom else (_of_the_margin(job.margins[0], best),)
    decided: dict[str, Any] = {name: getattr(best.settings, name) for name in _BY_LAYOUT}
    as_run = replace(job, runtime=replace(job.runtime, **decided))
    return (*margin, *_of_the_prediction_layers(job, best), *_of_each_type(as_run), *_of_the_samples(job))


def doubts(job: Job, best: TrainingEstimate) -> list[str]:
    """Those of the assumptions under which the plan may well be wrong."""
    lines = [_of_the_margin(0, best)] if best.spare < SAFE_MARGIN else []
    lines += [*guess_in_words(job.model), *[_STALE] * job.calibration.is_stale]
    lines += (line for group in job.cluster.groups for line in _of_the_evidence(_on_one(job, group)))
    lines += [_MIXED] * job.is_mixed + [_PACKED] * (job.samples is not None and job.runtime.packing is not False)
    return [*dict.fromkeys(lines)]


def _of_the_margin(margin: float, best: TrainingEstimate) -> str:
    why = "the estimate of memory can be too low"
    if margin == MARGINS[0]:
        return f"{margin:.0%} of each GPU's memory is kept free, since {why} (see headroom)"
    verdict = "fits with little to spare" if margin >= SAFE_MARGIN else "only just fits, and may run out of memory"
    return f"the job {verdict}: the best layout leaves {best.spare:.1%} of a GPU free, and {why}"


def _of_the_prediction_layers(job: Job, best: TrainingEstimate) -> Iterator[str]:
    if depth := job.model.mtp_layers:
        if job.launch(best.layout).model.mtp_layers:
            yield f"multi-token prediction of depth {depth} is trained, on the last stage"
        else:
            yield f"multi-token prediction is left out, since {job.framework} does not train it in this layout"


def _of_each_type(job: Job) -> Iterator[str]:
    if not job.is_mixed:
        yield from _of_one_type(job)
        return
    each = [_of_one_type(_on_one(job, group)) for group in job.cluster.groups]
    yield from (line for line in each[0] if all(line in lines for lines in each))
    for name, own in zip(job.names, each, strict=True):
        apart = (line for line in own if not all(line in lines for lines in each))
        yield from (line if name in line else f"{name}: {line}" for line in apart)
    yield "all types share one network, and stages send at the rate of its slowest cards"
    yield _MIXED


def _on_one(job: Job, group: GpuGroup) -> Job:
    runtime = replace(job.runtime, attention=attention_on(group.gpu, job.runtime.attention))
    return replace(job, cluster=Cluster((group,)), runtime=runtime)


def _of_the_samples(job: Job) -> Iterator[str]:
    if job.samples is None:
        return
    if (held := job.samples.held).tokenizer is not None:
        yield f"lengths are by the tokenizer of {shown(held.tokenizer)}"
    if held.estimated:
        yield f"{held.tokenized:,} rows were tokenized, and {held.estimated:,} scaled by their bytes (see sample)"
    if job.runtime.packing is not None:
        how = "packs the samples" if job.runtime.packing else "pads each micro-batch, and memory is for the longest"
        yield f"{job.framework.name}'s own loader {how}"
        yield from [_PACKED] * job.runtime.packing
        return
    if job.runtime.attention.startswith("flash"):
        yield "sequences come from plan.sampler, and the attention kernel is told where each sample ends"
    else:
        yield f"sequences come from plan.sampler, and {job.runtime.attention} attention still forms the whole square"
    if job.framework.packing == "none":
        yield f"the loader is your own: {job.framework} has no export that keeps samples apart"
    elif job.framework.packing == "own-loader":
        yield f"with {job.framework.name}'s own loader, which the export uses, sequences are packed but not balanced"
    if job.cluster.gpus > 1:
        yield "ranks wait for each other after every micro-batch, and a pipeline's micro-batches all take the mean time"
    yield _PACKED


def _of_one_type(job: Job) -> tuple[str, ...]:
    return (
        *_of_the_system(job),
        *_of_the_model(job),
        *tuning_in_words(job.runtime, job.model, (*defaults().measured_techniques, *job.calibration.techniques)),
        *_of_the_budget(job),
        *_of_the_calibration(job.calibration),
        *_of_the_evidence(job),
    )


def _that_apply(applies: dict[str, object]) -> list[str]:
    return [name for name, holds in applies.items() if holds]


def _of_the_system(job: Job) -> Iterator[str]:
    runtime, gpu, constraints = job.runtime, job.gpu, job.framework.constraints
    kernels = f"{runtime.attention} attention, {runtime.loss} loss"
    precision = f"{runtime.fp8_recipe} fp8" if runtime.precision == "fp8" else runtime.precision
    states = "" if runtime.state_precision == "mixed" else f" in {runtime.state_precision}"
    yield f"{precision} with {runtime.grad_precision} gradients, {OPTIMIZERS[runtime.optimizer]}{states}, {kernels}"
    if runtime.cuda_graphs != "none":
        graphed = "the whole step" if runtime.cuda_graphs == "full" else "each layer, without routed experts"
        yield f"CUDA graphs of {graphed}, unless layers are fully recomputed"
    if runtime.recompute_modules:
        yield f"selective recomputation is of {', '.join(runtime.recompute_modules)}"
    if runtime.offload != "none":
        yield f"a node has {format_bytes(gpu.host_memory_bytes)} of RAM, which `ram` in a cluster file changes"
    if job.cluster.gpus == 1 and not job.names:
        return
    overlapped: dict[str, object] = {
        "DP": runtime.overlap_dp,
        "TP": runtime.overlap_tp,
        "CP": runtime.overlap_cp and constraints.context and runtime.cp_comm_type == "p2p",
        "EP": runtime.overlap_ep and job.has_experts,
        "PP": runtime.overlap_pp and "interleaved" in constraints.schedules,
    }
    yield f"overlapped traffic: {', '.join(_that_apply(overlapped)) or 'none'}"
    links = f"{gpu.scale_up_domain} linked at {format_rate(gpu.scale_up_bytes_per_s)}"
    yield f"{gpu.gpus_per_node} GPUs a node, {links}, {gpu.nic_bytes_per_s * 8 / 1e9:g} Gb/s of network each"


def _of_the_model(job: Job) -> Iterator[str]:
    runtime, model = job.runtime, job.model
    yield from guess_in_words(model)
    if job.has_experts:
        factor = f"{runtime.expert_imbalance:g}" if runtime.expert_imbalance else "1 + 0.04 log2(ep)"
        products = "grouped products" if runtime.grouped_experts else "a product for each expert"
        spread = f"{runtime.dispatcher} dispatcher, {products}, {factor} times the mean tokens on the busiest rank"
        yield spread if job.framework.constraints.expert else f"no expert parallelism, so no dispatcher; {products}"
    if model.vision:
        images = (
            f"{job.image_patches:,} image patches a sequence" if job.image_patches else "no images (see image_patches)"
        )
        state = "frozen" if runtime.lora_rank or "vision" in runtime.freeze else "trained"
        yield f"the vision tower is {state}, on the first stage, with {images}"


def _of_the_budget(job: Job) -> Iterator[str]:
    if job.tokens:
        price = job.cluster.groups[0].price_per_gpu_hour
        paid = f", a price of {price:g} a GPU hour" if price else ""
        passes = f" in {job.epochs:g} epoch{'s' * (job.epochs != 1)}" if job.epochs else ""
        yield f"{format_count(job.tokens)} tokens{passes} at {job.goodput:.0%} goodput{paid}"


def _of_the_calibration(calibration: Calibration) -> Iterator[str]:
    if calibration.runs or calibration.constants:
        error = calibration.step_error and calibration.step_error.after
        checked = "" if error is None else f", whose times it predicts within {error:.1%}"
        yield f"a calibration to {runs_in_words(calibration)}{checked}"
    if calibration.is_stale:
        yield _STALE


def _of_the_evidence(job: Job) -> Iterator[str]:
    thin: dict[str, object] = {
        "hybrid models": has_recurrent(job.model),
        "AMD GPUs": job.gpu.architecture == "cdna" and job.gpu.name not in job.calibration.gpus,
        "sequences this long": job.seq_len > _WELL_MEASURED_SEQ_LEN,
    }
    if few := _that_apply(thin):
        yield f"few measured runs cover {' or '.join(few)}"
    features: dict[str, object] = {
        "vision towers": job.image_patches,
        "sliding windows": has_windows(job.model),
        **{name: name not in _MEASURED_LAYERS for name in special_layers(job.model)},
    }
    if none := unmeasured(job.calibration, job.gpu, job.framework) + _that_apply(features):
        yield f"no measured run covers {' or '.join(none)}"
