"""A training run without its layout: the checked inputs, as the core and a saved plan take them."""

from typing import Any

import msgspec

from loadmaster.frameworks import load_framework
from loadmaster.frameworks.features import has_experts
from loadmaster.frameworks.framework import Framework
from loadmaster.inputs.cluster import Cluster, ClusterLike, GpuGroup
from loadmaster.inputs.gpu import Gpu
from loadmaster.inputs.model import Model, ModelLike
from loadmaster.records import limits
from loadmaster.records.errors import InputError, warn
from loadmaster.records.estimate import TrainingEstimate
from loadmaster.records.recipe import (
    Recipe,
)
from loadmaster.records.record import Record
from loadmaster.records.units import parse_count, parse_number, shown
from loadmaster.training.calibration import Calibration, CalibrationLike, load_calibration
from loadmaster.training.core_job import CoreJob
from loadmaster.training.recipes import SettingOptions, with_checked_settings

USUAL_GOODPUT = 0.9
_MOST_USUAL_STEP_TOKENS = 10**9


class JobOptions(SettingOptions, total=False):
    """The options that `plan_training` and `estimate_training` share. None takes the default."""

    calibration: CalibrationLike | None
    image_patches: int | None
    tokens: int | float | str | None
    goodput: float | None
    price_per_gpu_hour: float | None


class Job(Record, frozen=True, kw_only=True):
    """Everything that an estimate depends on except the layout."""

    model: Model
    cluster: Cluster
    seq_len: int
    global_batch: int
    image_patches: int
    framework: Framework
    recipe: Recipe
    calibration: Calibration
    tokens: int | None
    goodput: float

    @classmethod
    def read(
        cls,
        model: ModelLike,
        cluster: ClusterLike,
        seq_len: object,
        global_batch: object,
        framework: object,
        options: JobOptions,
    ) -> "Job":
        """Loads and checks a user's arguments."""
        model, known = Model.load(model), load_framework(framework)
        cluster = _one_group(Cluster.load(cluster), options.get("price_per_gpu_hour"))
        settings = {name: options.get(name) for name in SettingOptions.__annotations__}
        patches, tokens, goodput = options.get("image_patches"), options.get("tokens"), options.get("goodput")
        job = cls(
            model=model,
            cluster=cluster,
            seq_len=_parse_exact(seq_len, "seq_len", limits.SEQ_LEN),
            global_batch=_parse_exact(global_batch, "global_batch", limits.GLOBAL_BATCH),
            image_patches=0 if patches is None else parse_count(patches, "image_patches", least=0, most=limits.SEQ_LEN),
            framework=known,
            recipe=with_checked_settings(known.recipe_for(model), cluster.groups[0].gpu, model, settings),
            calibration=load_calibration(options.get("calibration")),
            tokens=None if tokens is None else parse_count(tokens, "tokens", most=limits.TOKENS),
            goodput=USUAL_GOODPUT if goodput is None else parse_number(goodput, "goodput", least=0.01, most=1),
        )
        if job.image_patches and model.vision is None:
            raise InputError(f"image_patches is {job.image_patches}, but {model.name} has no vision tower")
        if tokens is None and (goodput is not None or options.get("price_per_gpu_hour") is not None):
            warn("goodput and price_per_gpu_hour count only with a budget of tokens, and none was given")
        if job.seq_len * job.global_batch > _MOST_USUAL_STEP_TOKENS and job.global_batch >= 2**20:
            warn(f"global_batch is {job.global_batch:,}, and counts rows of seq_len, not tokens")
        return job

    @property
    def gpu(self) -> Gpu:
        """The type of every GPU."""
        return self.cluster.groups[0].gpu

    @property
    def has_experts(self) -> bool:
        """Whether any layer has routed experts."""
        return has_experts(self.model)

    def for_core(self) -> tuple[bytes, bytes]:
        """The core's `Job` and `Outlook`."""
        calibration = self.calibration
        job = CoreJob(
            model=self.model,
            gpu=self.gpu,
            gpus=self.cluster.gpus,
            seq_len=self.seq_len,
            global_batch=self.global_batch,
            image_patches=self.image_patches,
            recipe=self.recipe,
            rules=self.framework.rules_for(self.gpu, self.model, self.recipe, self.seq_len),
            constants=calibration.values,
        )
        unfamiliar = bool(calibration.unmeasured(self.gpu, self.framework))
        outlook = {
            "likely_range": calibration.likely_range(experts=self.has_experts, unfamiliar=unfamiliar),
            "tokens": self.tokens,
            "goodput": self.goodput,
            "price_per_gpu_hour": self.cluster.groups[0].price_per_gpu_hour,
        }
        return msgspec.json.encode(job), msgspec.json.encode(outlook)

    def estimate_from(self, figures: dict[str, Any]) -> TrainingEstimate:
        """The record for an estimate that the core returned."""
        return msgspec.convert(figures | {"settings": self.recipe.settings}, TrainingEstimate)


def _parse_exact(value: object, what: str, most: int) -> int:
    """A size whose divisors matter, so that `1M` for 1,048,576 would change the plan."""
    if isinstance(value, str) and value.strip().endswith(("m", "M")):
        raise InputError(f"{what} is {shown(value)}, which could be decimal or binary: write the number in full")
    return parse_count(value, what, most=most)


def _one_group(cluster: Cluster, price: float | None) -> Cluster:
    first = cluster.groups[0]
    if any(group.gpu != first.gpu for group in cluster.groups):
        raise InputError(f"cluster {cluster} mixes GPU types or links, and training is planned for one: give one group")
    if price is None and all(group.price_per_gpu_hour for group in cluster.groups):
        prices = {group.price_per_gpu_hour for group in cluster.groups}
        paid = sum(group.count * (group.price_per_gpu_hour or 0) for group in cluster.groups)
        price = prices.pop() if len(prices) == 1 else paid / cluster.gpus
    return Cluster((GpuGroup(first.gpu, cluster.gpus, price),))
