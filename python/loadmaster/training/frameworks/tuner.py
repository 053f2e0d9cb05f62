"""What TRL, axolotl and LLaMA-Factory share: the one YAML file that runs their `Trainer`, written, read and edited."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from os.path import exists, expanduser
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from msgspec.structs import replace

from loadmaster import limits
from loadmaster.errors import InputError, named, naming
from loadmaster.files import file_label, read_json
from loadmaster.files.documents import edited_yaml, parse_yaml, put
from loadmaster.hardware.cluster import Cluster, ClusterLike
from loadmaster.hardware.gpu import Gpu
from loadmaster.models import Model
from loadmaster.models.modules import EXPERTS, ROUTER, adaptable, all_linear, linear_modules
from loadmaster.options import read_arguments
from loadmaster.training.frameworks.framework import (
    Constraints,
    Edits,
    Export,
    Launch,
    RunFile,
    Sources,
    StatedRun,
)
from loadmaster.training.frameworks.transformers import Trainer
from loadmaster.training.layout import Layout
from loadmaster.training.options import TuningOptions
from loadmaster.training.planner import plan_training
from loadmaster.training.runtime import Cutting, Offload, Optimizer, RuntimeConfig
from loadmaster.units import parse_count, parse_number, shown
from loadmaster.words import parse_flag

Keys: TypeAlias = dict[str, Any]
"""Values by dotted key. None is one that is left out."""

_CONSTRAINTS = Constraints(
    tensor=False,
    sequence=False,
    context=False,
    expert=False,
    schedules=(),
    zero=(0, 2, 3),
    recompute=("none", "full"),
    masks_sparse_attention=True,
    trains_mtp="never",
)
RUNTIME = RuntimeConfig(fused_norm=False, cast_on_gather=True, stops_recompute_early=True, autocasts=True)
OPTIMIZERS = {"adamw": "adamw_torch_fused", "adamw-8bit": "adamw_bnb_8bit", "adafactor": "adafactor"}
SYNC_EACH_BATCH = "accelerator_config.gradient_accumulation_kwargs.sync_each_batch"
"""Without it, every GPU accumulates whole gradients under FSDP."""
MLP_MODULES = {"gate_proj", "up_proj", "down_proj"}
"""PEFT takes these names for the routed experts too."""
_PEFT_TARGETS = {"phi": "q_proj v_proj fc1 fc2", "nemotron_h": "q_proj k_proj v_proj o_proj"}
"""Where PEFT's default is not the queries' and the values' projection."""
_FROM_PEFT = "q_proj v_proj query_key_value c_attn Wqkv"
_ZERO = "zero_optimization"


class Config:
    """A file's values by dotted key, over its trainer's defaults."""

    def __init__(self, values: object, defaults: Mapping[str, Any], folder: Path) -> None:
        if not isinstance(values, dict):
            raise InputError(f"expected keys with their values, not {shown(values)}")
        self._values, self._defaults, self._folder = values, defaults, folder

    def _own(self, key: str) -> Any:
        value: Any = self._values
        for part in key.split("."):
            # Both trainers take the keys of `fsdp_config` with Accelerate's prefix too.
            value = value.get(part, value.get(f"fsdp_{part}")) if isinstance(value, dict) else None
        return value

    def spelled(self, key: str) -> str:
        """With Accelerate's prefix, if the file has that."""
        parent, _, last = key.rpartition(".")
        siblings = self._own(parent)
        return f"{parent}.fsdp_{last}" if isinstance(siblings, dict) and f"fsdp_{last}" in siblings else key

    def has(self, key: str) -> bool:
        """Whether the file sets it."""
        return self._own(key) is not None

    def is_null(self, key: str) -> bool:
        """Whether the file has it with no value."""
        return key in self._values and not self.has(key)

    def get(self, key: str) -> Any:
        """None if it has no default either."""
        return self._own(key) if self.has(key) else self._defaults.get(key)

    def word(self, key: str) -> str | None:
        """As text in lower case."""
        return None if (value := self.get(key)) is None else str(value).strip().lower()

    def flag(self, key: str, *, default: bool = False) -> bool:
        """A switch."""
        return default if (value := self.get(key)) is None else parse_flag(value, key)

    def is_on(self, key: str) -> bool:
        """A switch that may also name a mode or a file."""
        return bool(self.get(key)) and self.word(key) not in ("false", "no", "off")

    def matters(self, key: str) -> bool:
        """Whether it is on, and no size or count of 1."""
        return self.is_on(key) and self.word(key) != "1"

    def count(self, key: str, most: int = limits.GLOBAL_BATCH) -> int:
        """A whole number from 1."""
        return parse_count(self.get(key), key, most=most)

    def number(self, key: str) -> float:
        """Zero if it is left out."""
        return parse_number(self.get(key) or 0, key)

    def entries(self, key: str) -> list[dict[str, Any]]:
        """The mappings in a list."""
        return [each for each in value if isinstance(each, dict)] if isinstance(value := self.get(key), list) else []

    def find(self, path: object) -> Path | None:
        """A trainer looks from where it is started, which may be here or beside its file."""
        places = (expanduser(str(path)), self._folder / str(path)) if path else ()  # noqa: PTH111
        return next((Path(place) for place in places if exists(place)), None)  # noqa: PTH110


class Names(NamedTuple):
    """A trainer's keys for what all have."""

    model: str = "model_name_or_path"
    revision: str = "model_revision"
    seq_len: str = "max_length"
    micro_batch: str = "per_device_train_batch_size"
    epochs: str = "num_train_epochs"
    optimizer: str = "optim"


class Tuner(Trainer, frozen=True, kw_only=True):
    """A subclass has the tables, and the four methods that write and read its own keys."""

    ACCEPTS: ClassVar[Mapping[str, Any]] = {
        **Trainer.ACCEPTS,
        "state_precision": ("mixed", "bf16", "fp32"),
        "activation_offload": (False, True),
    }
    METHODS: ClassVar[tuple[str, ...]] = ("sft", "dpo", "grpo")
    NAMES: ClassVar[Names] = Names()
    DEFAULTS: ClassVar[Keys] = {}
    """What it takes for a key that a file leaves out."""
    REPLACES: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """The other keys that set what a key does, and so are cleared when it is changed."""
    UNPRICED: ClassVar[tuple[str, ...]] = ()
    """Keys that change the cost in a way that the estimate cannot follow."""
    OVERSIZE: ClassVar[tuple[Cutting, ...]] = ("truncate",)
    UPCASTS: ClassVar[bool] = False
    """Whether it casts weights that were loaded in 16 bits to fp32 to train them, as FSDP and DeepSpeed do."""

    constraints: Constraints = _CONSTRAINTS
    freezes: bool = True
    optimizers: tuple[Optimizer, ...] = ("adamw-8bit", "adafactor")
    offloads: tuple[Offload, ...] = ("optimizer", "parameters")
    packing: Literal["trainer"] = "trainer"

    def own_keys(self, runtime: RuntimeConfig, layout: Layout, model: Model, kernel: str) -> Keys:
        """Those that state a run, beyond the ones that all trainers have."""
        raise NotImplementedError

    def start(self, launch: Launch) -> tuple[Keys, list[str], list[str]]:
        """What only a new file needs, its data above all; notes, with the command; and departures from the plan."""
        raise NotImplementedError

    def stated(self, config: Config, method: str | None) -> dict[str, Any]:
        """The options, `recompute` and `kernel` that its own keys come to. `method` is the user's.

        `keeps` tells of some options whether other keys rule out changing them.
        """
        raise NotImplementedError

    def data_files(self, config: Config) -> Iterator[tuple[object, object]]:
        """Each dataset's path, with the field that holds its text if the file names one."""
        raise NotImplementedError

    def misreads(self, sources: Sources) -> bool:
        """Whether it would refuse such rows, or silently drop their turns."""
        return False

    def with_defaults(
        self, options: Mapping[str, Any], model: Model, gpus: int, *, has_samples: bool
    ) -> Mapping[str, Any]:
        method = options.get("method", "sft")
        if options.get("packing") and method != "sft":
            raise InputError(f"{self.name} packs only for sft: leave out {named('packing')}")
        defaults: dict[str, Any] = {
            "packing": has_samples and method == "sft",
            "reference": method == "dpo",
            "deepspeed": options.get("offload") == "optimizer",
            "loss": "chunked" if method == "sft" else self.runtime.loss,
        }
        if options.get("lora_rank") and EXPERTS in all_linear(model):
            defaults["lora_targets"] = [name for name in linear_modules(model) if name not in MLP_MODULES]
        if not (options.get("lora_rank") or self.UPCASTS or options.get("deepspeed", defaults["deepspeed"])):
            as_loaded = "fp32" if "fp32" in self.ACCEPTS["state_precision"] else "bf16"
            if gpus == 1 and options.get("state_precision") == "mixed":
                raise InputError(
                    f"on one GPU {self.name} trains the weights as it loads them: "
                    f"plan with {named('state_precision')} {as_loaded}"
                )
            shards = gpus > 1 and options.get("optimizer") != "adafactor"
            defaults["state_precision"] = "mixed" if shards else as_loaded
        return {**defaults, **options}

    def lacks(self, runtime: RuntimeConfig) -> str | None:
        return "frozen parts" if runtime.freeze or runtime.freeze_layers else super().lacks(runtime)

    def constraints_for(self, gpu: Gpu, model: Model, runtime: RuntimeConfig, seq_len: int) -> Constraints:
        """Unsharded it runs DistributedDataParallel, and otherwise FSDP2 or DeepSpeed."""
        stages = {0, 1, 2, 3} if runtime.deepspeed or not self.only_advisable else {0, 2, 3}
        if self.only_advisable:
            stages &= {"none": stages, "optimizer": {2, 3}, "parameters": {3}}[runtime.offload]
            is_full = not runtime.lora_rank
            # FSDP shards no integer weights, and Adafactor does not take its tensors. Sharded, weights are upcast.
            if runtime.quantization == "int8":
                stages &= {0, 1, 2} if runtime.deepspeed else {0}
            if (runtime.optimizer == "adafactor" and not runtime.deepspeed) or runtime.state_precision == "bf16":
                stages &= {0}
            elif runtime.deepspeed or (is_full and runtime.state_precision == "mixed" and not self.UPCASTS):
                stages -= {0}
        if not stages:
            raise InputError(f"{self.name} cannot shard or offload with this optimizer, its state or this quantization")
        by_fsdp = runtime.offload != "none" and not runtime.deepspeed
        return replace(self.constraints, zero=tuple(sorted(stages)), offloads_only_shards=by_fsdp)

    def check(self, gpu: Gpu, model: Model, runtime: RuntimeConfig, seq_len: int) -> None:
        super().check(gpu, model, runtime, seq_len)
        is_narrow = runtime.deepspeed or runtime.state_precision == "bf16"
        if runtime.precision != "fp32" and (runtime.grad_precision != "fp32") != is_narrow:
            raise InputError(f"{self.name} cannot state the gradients' format: leave out {named('grad_precision')}")
        if runtime.offload == "optimizer" and not runtime.deepspeed:
            raise InputError(f"only DeepSpeed offloads the optimizer alone: give {named('deepspeed')} too")
        targets = set(runtime.lora_targets)
        if targets != reached(module_names(runtime), model) and not self.states_all_linear(targets, model):
            raise InputError(
                f"PEFT takes the names of an MLP's modules for the routed experts too, so {self.name} cannot state "
                f"these {named('lora_targets')}: give them together, leave both out, or plan for transformers"
            )

    def states_all_linear(self, targets: set[str], model: Model) -> bool:
        """Whether these are PEFT's `all-linear`, and it can pass that word on."""
        return targets == set(all_linear(model)) and not model.vision

    def keys(self, launch: Launch, kernel: str) -> Keys:
        """All that the estimate assumed."""
        runtime, layout, names = launch.runtime, launch.layout, self.NAMES
        keys: Keys = {
            names.seq_len: launch.seq_len,
            names.micro_batch: layout.micro_batch,
            "gradient_accumulation_steps": launch.micro_batches,
            names.epochs: launch.epochs,
            names.optimizer: OPTIMIZERS[runtime.optimizer],
            "bf16": runtime.precision == "bf16",
            "fp16": runtime.precision == "fp16",
            "deepspeed": _zero(runtime, layout) if runtime.deepspeed else None,
        }
        if layout.zero and launch.gpus > 1 and not runtime.deepspeed:
            keys |= self.fsdp_keys(offloads=runtime.offload != "none") | {
                "fsdp_config.auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
                "fsdp_config.reshard_after_forward": layout.zero == 3,
                SYNC_EACH_BATCH: True,
                names.optimizer: OPTIMIZERS[runtime.optimizer].replace(
                    "bnb", "torch"
                ),  # Only torchao's takes DTensors.
            }
        return keys | self.own_keys(runtime, layout, launch.model, kernel)

    def fsdp_keys(self, *, offloads: bool) -> Keys:
        """Those that switch FSDP2 on."""
        return {"fsdp": True, "fsdp_config.version": 2, "fsdp_config.cpu_offload": offloads}

    def export(self, launch: Launch) -> Export:
        from loadmaster.training.frameworks.export import blank, known, yaml_file
        from loadmaster.training.frameworks.transformers.export import mixer_packages

        runtime, sources, names = launch.runtime, launch.sources, self.NAMES
        if launch.oversize not in (None, "error", *self.OVERSIZE):
            raise InputError(
                f"{self.name} cannot {launch.oversize} long samples: "
                f"plan with {named('oversize')} {' or '.join(self.OVERSIZE)}"
            )
        kernel = self.kernel(launch.gpu, launch.model, runtime, launch.seq_len)
        first, notes, departures = self.start(launch)
        keys: Keys = {names.model: sources.model or blank("its Hub id or folder"), names.revision: sources.revision}
        keys |= first | self.keys(launch, kernel) | {"max_steps": None if launch.epochs else launch.steps}
        if runtime.attention in ("fused-softmax", "flash1"):
            departures.append(f"transformers has no {runtime.attention} attention, and runs {kernel}")
        if launch.gpus > 1 and not runtime.overlap_dp and not runtime.deepspeed:
            departures.append("PyTorch always overlaps data-parallel traffic with computation")
        needed = {"flash-attn": kernel.startswith("flash"), "torchao": keys[names.optimizer] == "adamw_torch_8bit"}
        notes += [f"It needs the package {package}." for package, is_needed in needed.items() if is_needed]
        if packages := mixer_packages(launch.model):
            without = "packed samples leak into each other" if runtime.packing else "it runs far slower"
            notes.append(f"Install {packages}. Without those kernels, {without}.")
        if launch.gpus > launch.gpu.gpus_per_node:
            notes.append("Run it on every node, with the number of nodes, its rank and the address of the first.")
        values: dict[str, Any] = {}
        for key, value in known(keys).items():
            put(values, key, value)
        return yaml_file(launch, notes, departures, values)

    def parse(self, file: RunFile) -> StatedRun:
        values = parse_yaml(str(file.content), label := file_label(file.path))
        with naming(label):
            file.refuse_arguments()
            config = Config(values, {"gradient_accumulation_steps": 1, **self.DEFAULTS}, file.path.parent)
            return _stated_run(file, self, config)

    def edits(self, run: StatedRun, launch: Launch) -> Edits:
        return _edited(self, run, launch)[0]

    def edited(self, run: StatedRun, launch: Launch) -> str:
        return _edited(self, run, launch)[1]


def sign(keys: str) -> str:
    """A pattern for any of these keys, in YAML or JSON."""
    return rf"""(^|[{{,])[^\S\n]*["']?({keys})["']?[^\S\n]*:"""


def _zero(runtime: RuntimeConfig, layout: Layout) -> dict[str, Any]:
    """DeepSpeed's own config, in which `auto` takes the trainer's value."""
    parts = {"none": (), "optimizer": ("optimizer",), "parameters": ("optimizer", "param")}[runtime.offload]
    zero: dict[str, Any] = {"stage": layout.zero, "overlap_comm": runtime.overlap_dp}
    zero |= {f"offload_{part}": {"device": "cpu", "pin_memory": True} for part in parts}
    zero |= {"stage3_gather_16bit_weights_on_model_save": True} if layout.zero == 3 else {}
    taken = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    formats = {name: {"enabled": "auto"} for name in ("bf16", "fp16")}
    # On the host DeepSpeed needs its own Adam.
    adam = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
    return {
        "zero_optimization": zero,
        **dict.fromkeys(taken, "auto"),
        **formats,
        **({"optimizer": adam} if parts else {}),
    }


def module_names(runtime: RuntimeConfig) -> list[str]:
    """The adapters' targets, with the routed experts by the names that PEFT takes for them."""
    targets = set(runtime.lora_targets)
    return sorted(targets - {EXPERTS, ROUTER} | (MLP_MODULES if EXPERTS in targets else set()))


def reached(names: Iterable[str], model: Model) -> set[str]:
    """The targets that PEFT finds for these names."""
    wanted = {name.rpartition(".")[2] for name in names}
    wanted |= {EXPERTS} if wanted & MLP_MODULES and EXPERTS in all_linear(model) else set()
    return {path for path in adaptable(model) if path.rpartition(".")[2] in wanted}


def peft_targets(runtime: RuntimeConfig, model: Model) -> str | list[str]:
    """PEFT's `target_modules`. Plain names would also reach a vision tower, and TRL takes one alone for a pattern."""
    names = module_names(runtime)
    if set(runtime.lora_targets) == set(all_linear(model)) and not model.vision:
        return "all-linear"
    if model.vision or len(names) == 1:
        return rf"(?!.*(vision|visual|audio)).*\.({'|'.join(names)})"
    return names


def _stated_run(file: RunFile, tuner: Tuner, config: Config) -> StatedRun:
    names, given = tuner.NAMES, file.options
    caveats = [f"the estimate does not follow its {key}" for key in tuner.UNPRICED if config.matters(key)]
    source = _model_source(config, tuner)
    if not (source or file.model):
        raise InputError(f"it has no {names.model}: name the model too")
    model = file.model or Model.load(source)
    stated: dict[str, Any] = {"quantization": _quantization(config), "oversize": tuner.OVERSIZE[0]}
    stated |= tuner.stated(config, given.get("method"))
    if stated["method"] is None:
        caveats.append("its keys do not tell the method, so it is estimated as sft (see method)")
    elif stated["method"] not in tuner.METHODS:
        raise InputError(f"it runs {shown(stated['method'])}, and only {', '.join(tuner.METHODS)} are estimated")
    zero, sharding = _sharding(config, caveats)
    kernel, recomputes, keeps = stated.pop("kernel") or "sdpa", stated.pop("recompute"), stated.pop("keeps")
    stated |= sharding | {"method": stated["method"] or "sft"}
    stated["optimizer"] = _optimizer(config.word(names.optimizer) or "adamw", zero, stated, caveats)
    is_fp16 = config.is_on("fp16") or (config.word("bf16") == "auto" and not _has_bf16(given["cluster"]))
    stated.setdefault("precision", "fp16" if is_fp16 else "bf16" if config.is_on("bf16") else "fp32")
    stated["reference"] &= stated["method"] != "sft"
    stated["packing"] &= stated["method"] == "sft"
    if is_adapted := "lora_rank" in stated:
        stated["lora_targets"] = _targets(stated["lora_targets"], model, caveats)
    elif stated["quantization"] != "none" and not given.get("lora_rank"):
        raise InputError("it loads quantized weights, which cannot be trained, and has no adapters: turn LoRA on")
    if stated["state_precision"] == "bf16" and (is_adapted or zero or stated["precision"] != "bf16"):
        stated["state_precision"] = "mixed"  # Adapters are in fp32, and so is whatever is sharded.
    if "eager" in kernel or stated["precision"] == "fp32":
        stated["attention"] = "plain"
    elif stated["packing"] and "sdpa" in kernel:
        stated["attention"] = "flash1"  # It takes the ends of samples as a mask, for its memory-efficient kernel.
    options = read_arguments(plan_training, stated)
    if config.number("max_steps") > 0:
        caveats.append("it stops at max_steps, so the length of the run is not given")
    elif "tokens" not in given:
        options |= read_arguments(plan_training, {"epochs": config.get(names.epochs)})
    micro_batch, seq_len = config.count(names.micro_batch), config.count(names.seq_len, limits.SEQ_LEN)
    accumulation = config.count("gradient_accumulation_steps")
    if zero and not stated["deepspeed"] and accumulation > 1 and not config.flag(SYNC_EACH_BATCH):
        caveats.append(f"it is estimated with {SYNC_EACH_BATCH}, without which each GPU holds whole gradients")
    of_the_run: dict[str, Any] = {name: options.pop(name) for name in ("epochs", "oversize") if name in options}
    if "lengths" not in given:
        tokenizer = given.get("tokenizer") or given.get("model") or source
        of_the_run["lengths"] = _lengths(config, tuner, {**given, "tokenizer": tokenizer}, caveats)
    if of_the_run.get("lengths", given.get("lengths")) is None:
        of_the_run = {"packing": options["packing"]}  # Nothing says which would be faster.
    elif config.flag("pad_to_sequence_len") and stated["method"] == "sft" and not stated["packing"]:
        options["pad_multiple"] = seq_len
    of_the_run |= {name: options[name] for name, is_kept in keeps.items() if is_kept}
    if stated["method"] == "grpo":
        held, written = of_the_run.get("lengths"), options["completion_len"]
        limit = (seq_len if seq_len > written else seq_len + written) if config.has(names.seq_len) else 0
        seq_len = int(held.array.max()) + written if held else limit  # Nothing cuts a prompt.
        of_the_run.pop("oversize", None)
    elif tuner.name == "trl" and config.is_null(names.seq_len):  # It then cuts nothing.
        seq_len = int(held.array.max()) if (held := of_the_run.get("lengths")) else 0
    kept = {name: value for name, value in options.items() if name in TuningOptions.__annotations__}
    recomputes = recomputes or config.flag("fsdp_config.activation_checkpointing")
    return StatedRun(
        framework=tuner,
        settings={"deepspeed": json.dumps(_deepspeed(config), default=str)},
        model=model,
        gpus=None,
        seq_len=seq_len or None,
        global_batch=None,
        gpu_batch=micro_batch * accumulation,
        layout=Layout(micro_batch=micro_batch, zero=zero, recompute="full" if recomputes else "none"),
        runtime_fields=options,
        options={name: value for name, value in (kept | of_the_run).items() if value is not None},
        # Adapters train as well over a base in 16 bits.
        free=("state_precision",) if is_adapted or given.get("lora_rank") else (),
        caveats=tuple(caveats),
        source=source,
        text=str(file.content),
    )


def _model_source(config: Config, tuner: Tuner) -> str:
    name, revision = str(config.get(tuner.NAMES.model) or ""), config.get(tuner.NAMES.revision)
    if folder := config.find(name):
        return str(folder)
    return f"{name}@{revision}" if revision not in (None, "main") else name


def _has_bf16(cluster: ClusterLike) -> bool:
    try:
        return Cluster.load(cluster).groups[0].gpu.has_bf16
    except InputError:  # It is refused later, in better words.
        return True


def _quantization(config: Config) -> str:
    return "nf4" if config.flag("load_in_4bit") else "int8" if config.flag("load_in_8bit") else "none"


def _optimizer(name: str, zero: int, stated: Mapping[str, Any], caveats: list[str]) -> str:
    kind = "adamw-8bit" if "8bit" in name else "adafactor" if "adafactor" in name else "adamw"
    only_adamw = stated["offload"] != "none" or (kind == "adafactor" and zero > 0 and not stated["deepspeed"])
    if ("adam" not in name and kind != "adafactor") or (only_adamw and kind != "adamw"):
        kind = "adamw" if only_adamw else kind
        caveats.append(f"its optimizer {shown(name)} is estimated as {kind}")
    return kind


def _deepspeed(config: Config) -> Any:
    """Its config, if the file holds it or names one that is here."""
    given = config.get("deepspeed")
    return given if isinstance(given, dict) else (path := config.find(given)) and read_json(path)


def _sharding(config: Config, caveats: list[str]) -> tuple[int, dict[str, Any]]:
    """The ZeRO stage, with the options that go with it."""
    if not (given := config.get("deepspeed")):
        if not (config.is_on("fsdp") or config.is_on("fsdp_config")):
            return 0, {"deepspeed": False, "offload": "none"}
        older = f"{config.word('fsdp')} {config.word('fsdp_config.sharding_strategy')}"
        keeps = "shard_grad_op" in older or config.word("fsdp_config.reshard_after_forward") in ("false", "no")
        offloads = "offload" in older or any(
            config.flag(f"fsdp_config.{key}") for key in ("cpu_offload", "offload_params")
        )
        return 2 if keeps else 3, {"deepspeed": False, "offload": "parameters" if offloads else "none"}
    if (own := _deepspeed(config)) is None:
        if not (stage := re.search(r"z(?:ero)?_?([0-3])", name := Path(str(given)).name)):
            raise InputError(f"deepspeed is {shown(given)}, which is not found: run this where the trainer is started")
        caveats.append(f"{shown(given)} is not found, so its stage and any offloading are taken from its name")
        own = {_ZERO: {"stage": stage[1], "offload_optimizer": {"device": "cpu" if "offload" in name else "none"}}}
    zero = Config(Config(own, {}, Path()).get(_ZERO) or {}, {"stage": 0}, Path())
    parts = {"parameters": "offload_param.device", "optimizer": "offload_optimizer.device"}
    offload = next((name for name, key in parts.items() if zero.word(key) not in (None, "none")), "none")
    return parse_count(zero.get("stage"), "DeepSpeed's stage", least=0, most=3), {"deepspeed": True, "offload": offload}


def _targets(given: object, model: Model, caveats: list[str]) -> tuple[str, ...]:
    """A list, names with commas, or a pattern, which is taken for the names in it. PEFT skips what a model lacks."""
    text = str(given or _PEFT_TARGETS.get(model.family, _FROM_PEFT))
    text = re.sub(r"\((?:\?:)?([\w|]+)\)(_\w+)", lambda group: f"{group[1]}|".replace("|", f"{group[2]} "), text)
    words = set(re.findall(r"[\w-]+", text))
    if "all-linear" in words:
        return all_linear(model)
    found = reached(linear_modules(model) if "all" in words else words, model)
    if ends := words & {"lm_head", "embed_tokens"}:
        caveats.append(f"the estimate leaves out its adapters on {' and '.join(sorted(ends))}")
    if not found:
        raise InputError(
            f"its adapters' targets are in no layer of {model.name}: name some of {', '.join(adaptable(model))}"
        )
    return tuple(path for path in adaptable(model) if path in found)


def _lengths(config: Config, tuner: Tuner, options: Mapping[str, Any], caveats: list[str]) -> Any:
    """Those of all its data, or None if any is not on this machine or cannot be tokenized here."""
    named = list(tuner.data_files(config))
    if not named or (missing := [path for path, _ in named if not config.find(path)]):
        what = f" {shown(str(missing[0]))}" if named and missing[0] else ""
        caveats.append(f"its data{what} is not found here, so every sequence is taken to be full (see lengths)")
        return None
    import numpy as np

    from loadmaster.batches.chat import load_tokenizer
    from loadmaster.training.samples import HeldLengths, held_lengths

    try:
        reading = {"tokenizer": load_tokenizer(options["tokenizer"]), "sample": options.get("sample", "auto")}
        each = [held_lengths(None, {"lengths": config.find(path), "column": key, **reading}) for path, key in named]
    except InputError as error:  # The trainer may have been told how to read other rows.
        caveats.append(f"every sequence is taken to be full, since its data cannot be counted: {error}")
        return None
    held = [one for one in each if one]
    arrays = [np.asarray(one.array) for one in held]
    if len({array.ndim for array in arrays}) > 1:
        raise InputError("some of its datasets hold preference pairs, and some do not")
    remedy = "convert it to messages with role and content" if held[1:] else "the export has a converted copy"
    caveats += [f"{tuner.name} misreads {one.sources.data}: {remedy}" for one in held if tuner.misreads(one.sources)]
    tokenized, sources = sum(one.tokenized for one in held), None if held[1:] else held[0].sources
    return HeldLengths(np.concatenate(arrays), held[0].tokenizer, tokenized, sources)


def _edited(tuner: Tuner, run: StatedRun, launch: Launch) -> tuple[Edits, str]:
    """The keys in which `launch` differs from the file, and the file with those changed."""
    values: Any = parse_yaml(run.text, "the file")
    config, changes, changed = Config(values, {}, Path()), Edits(), {}
    for key, value in _changed(tuner, run, launch, config):
        if config.get(key) != value:
            changes[key] = (_shown(config.get(key)), _shown(value))
            changed[key := config.spelled(key)] = value
            put(values, key, value)
    return changes, edited_yaml(run.text, changed)


def _changed(tuner: Tuner, run: StatedRun, launch: Launch, config: Config) -> Iterator[tuple[str, object]]:
    tuner.check(launch.gpu, launch.model, launch.runtime, launch.seq_len)
    runtime = replace(tuner.runtime, **run.runtime_fields)
    today = replace(
        launch,
        runtime=runtime,
        layout=replace(run.layout, dp=launch.gpus),
        seq_len=run.seq_len or launch.seq_len,
        global_batch=(run.gpu_batch or 1) * launch.gpus,
        epochs=run.options.get("epochs", launch.epochs),
    )
    kernel = tuner.kernel(launch.gpu, launch.model, launch.runtime, launch.seq_len)
    is_alike = (launch.runtime.attention, launch.runtime.packing) == (runtime.attention, runtime.packing)
    old, new = tuner.keys(today, kernel if is_alike else ""), tuner.keys(launch, kernel)
    if "fsdp_config.auto_wrap_policy" in old.keys() - new.keys():
        yield from dict.fromkeys(("fsdp", "fsdp_version", "fsdp_config")).items()
    if new["deepspeed"] and (own := json.loads(run.settings["deepspeed"])):
        # The user's optimizer, schedule and buckets stay. The Trainer refuses a batch that differs from its own.
        batch = {key: "auto" for key in own if key.endswith(("batch_size", "batch_size_per_gpu", "accumulation_steps"))}
        if old["deepspeed"] != new["deepspeed"] or own | batch != own:
            zero = {key: value for key, value in (own.get(_ZERO) or {}).items() if not key.startswith("offload_")}
            new["deepspeed"] |= own | batch | {_ZERO: zero | new["deepspeed"][_ZERO]}
    for key in [key for key in {**old, **new} if old.get(key) != new.get(key)]:
        value = new.get(key)
        if key == "plugins":  # The user's own stay.
            own = config.get(key) if isinstance(config.get(key), list) else []
            value = [*(each for each in value or () if each not in own), *own] or None
        yield key, False if value is None and config.get(key) is True else value
        yield from ((other, None) for other in tuner.REPLACES.get(key, ()))


def _shown(value: object) -> str:
    if isinstance(value, dict) and _ZERO in value:  # The rest may hold a logger's key.
        value = {_ZERO: value[_ZERO]}
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, default=str)
