"""What a plan takes for granted, in words."""

from loadmaster.records.recipe import OVERLAPS
from loadmaster.records.units import format_count, format_rate
from loadmaster.training.calibration import shipped_calibration
from loadmaster.training.job import Job

# Only a handful of the measured runs have longer rows and more than one node.
_WELL_MEASURED_SEQ_LEN = 32_768


def assumptions(job: Job) -> tuple[str, ...]:
    """One line for each thing that moves the answer, then one for each gap in the evidence."""
    recipe, gpu, rules = job.recipe, job.gpu, job.framework.rules
    has = (True, rules.tensor, rules.context, job.has_experts, "interleaved" in rules.schedules)
    overlapped = [name[-2:].upper() for name, used in zip(OVERLAPS, has, strict=True) if used and getattr(recipe, name)]
    selective = {
        "operators": "all but attention and every second matrix product",
        "modules": "norms, expert activations and latent up-projections"
        if "flash" in recipe.attention
        else "attention",
    }
    lines = [
        f"{recipe.precision} with {recipe.grad_precision} gradients, Adam, "
        f"{recipe.attention} attention, {recipe.loss} loss",
        f"overlapped traffic: {', '.join(overlapped) or 'none'}",
        f"{gpu.gpus_per_node} GPUs a node, {gpu.scale_up_domain} linked at {format_rate(gpu.scale_up_bytes_s)}, "
        f"{gpu.nic_bytes_s * 8 / 1e9:g} Gb/s of network each",
    ]
    if "selective" in rules.recompute:
        lines.append(f"selective recomputation covers {selective[recipe.selective]}")
    if job.has_experts:
        lines.append(
            f"{recipe.dispatcher} dispatcher, grouped products, "
            f"{recipe.expert_imbalance:g} times the mean tokens on the busiest expert rank"
        )
    if job.model.mtp_layers:
        lines.append(f"multi-token prediction of depth {job.model.mtp_layers} is trained, on the last stage")
    if job.model.vision:
        images = f"{job.image_patches:,} image patches a row" if job.image_patches else "no images (see image_patches)"
        lines.append(f"the vision tower is trained, on the first stage, with {images}")
    if job.tokens:
        price = job.cluster.groups[0].price_per_gpu_hour
        priced = f", {price:g} a GPU hour" if price else ""
        lines.append(f"{format_count(job.tokens)} tokens at {job.goodput:.0%} goodput{priced}")

    thin = {
        "mixtures of experts": job.has_experts,
        "rows this long": job.seq_len > _WELL_MEASURED_SEQ_LEN,
    }
    if few := [name for name, applies in thin.items() if applies]:
        lines.append(f"few measured runs cover {' or '.join(few)}")
    unmeasured = shipped_calibration().unmeasured(gpu, job.framework) + ["vision towers"] * bool(job.image_patches)
    if unmeasured:
        lines.append(f"no measured run covers {' or '.join(unmeasured)}")
    return tuple(lines)
