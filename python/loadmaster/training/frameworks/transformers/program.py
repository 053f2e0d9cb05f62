"""A script that writes and runs a small program around the `Trainer`. DeepSpeed's export is one too."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from loadmaster.errors import InputError
from loadmaster.training.frameworks import shell
from loadmaster.training.frameworks.degrees import degrees
from loadmaster.training.frameworks.launch import Export, Launch
from loadmaster.training.frameworks.python_code import Code, call, indented
from loadmaster.training.frameworks.transformers import tuning
from loadmaster.training.frameworks.transformers.kernels import kernel_arguments, kernel_departures

_FILE = "loadmaster_train.py"
_USAGE = "Run it on every node. Its arguments are TrainingArguments, such as --learning_rate and --output_dir."
_PROGRAM = """\
import os

{imports}

SEQ_LEN = {seq_len}
ARGUMENTS = {arguments}


def load_model(name):
    # Call this after making the TrainingArguments, which decide how the weights are loaded.
{load}


{definitions}


if __name__ == "__main__":
    parser = HfArgumentParser(TrainingArguments)
    parser.set_defaults(**ARGUMENTS)
    (arguments,) = parser.parse_args_into_dataclasses()
    model, rows = load_model(os.environ["MODEL"]), load_from_disk(os.environ["DATASET"])
{run}
"""
_COLLATE = """\
def collate(rows):
    batch = default_data_collator(rows)
    if batch["input_ids"].shape[1] != SEQ_LEN:
        raise ValueError(f"rows have {batch['input_ids'].shape[1]} tokens, and the plan is for {SEQ_LEN}")
    return {"labels": batch["input_ids"].clone(), **batch}"""
# The two rules of Liger Kernel that replace the loss. Its other kernels were not priced.
_LIGER = {"fused_linear_cross_entropy": True, "cross_entropy": False}
_LIGER |= dict.fromkeys(("rope", "rms_norm", "layer_norm", "swiglu", "geglu"), False)


@dataclass(kw_only=True)
class Sharding:
    """What one way of spreading the model adds to the program."""

    arguments: dict[str, object]
    """Of `TrainingArguments`."""
    loading: dict[str, object]
    """Of `from_pretrained`."""
    upcasts: bool = False
    """Whether the weights that are trained must then be cast to fp32."""
    after_loading: list[str] = field(default_factory=list)
    """Statements that change the `model`."""
    imports: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)
    """Statements of the trainer, for what `TrainingArguments` cannot say."""
    before_pass: list[str] = field(default_factory=list)
    """Statements that it runs before each micro-batch."""
    before_saving: list[str] = field(default_factory=list)
    """Statements between training and the saving of the whole model."""
    prelude: str = ""
    """Shell lines before the program."""
    departures: list[str] = field(default_factory=list)


def script(launch: Launch, sharding: Sharding) -> Export:
    """Raises InputError for a setting that the `Trainer` does not have."""
    program = _program(launch, sharding)
    rows = "the input_ids of one sample" if launch.oversize else f"{launch.seq_len} input_ids"
    needs = {
        "MODEL": "the Hub id or the folder of the model",
        "DATASET": f"a folder from Dataset.save_to_disk with {rows} in each row",
    }
    return shell.script(
        launch,
        _USAGE,
        [*sharding.departures, *_departures(launch)],
        shell.needs(needs),
        sharding.prelude,
        shell.write_file(_FILE, program),
        shell.command([*shell.torchrun(launch), f'{_FILE} "$@"']),
    )


def _departures(launch: Launch) -> Iterator[str]:
    yield from kernel_departures(launch)
    if launch.runtime.loss == "chunked":
        yield "the chunked loss is Liger Kernel's, which picks its own chunks and leaves some families a plain loss"


def _arguments(launch: Launch) -> dict[str, object]:
    runtime, sizes = launch.runtime, degrees(launch)
    if runtime.precision == "fp8":
        raise InputError("the Trainer of transformers has no precision fp8: plan with precision bf16")
    if runtime.loss == "fused":
        raise InputError("transformers has no fused loss: plan with loss plain or chunked")
    return {
        "per_device_train_batch_size": sizes.micro_batch,
        "gradient_accumulation_steps": sizes.micro_batches,
        **({"max_steps": sizes.steps} if sizes.steps else {}),
        "dataloader_drop_last": True,
        "bf16": runtime.precision == "bf16",
        "fp16": runtime.precision == "fp16",
        **tuning.OPTIMIZERS[runtime.optimizer],
        "torch_compile": False,
        "use_liger_kernel": runtime.loss == "chunked",
        **({"liger_kernel_config": _LIGER} if runtime.loss == "chunked" else {}),
    }


def _program(launch: Launch, sharding: Sharding) -> str:
    auto = "AutoModelForImageTextToText" if launch.model.vision else "AutoModelForCausalLM"
    names = f"{auto}, HfArgumentParser, Trainer, TrainingArguments"
    if launch.oversize:
        packing = call("dict", oversize=launch.oversize, cost_model=Code("model.config.to_dict()"))
        definitions = f"class PlannedTrainer(PackedTrainerMixin, Trainer):\n{indented(_methods(sharding))}"
        batching: dict[str, object] = {"seq_len": Code("SEQ_LEN"), "sampler_options": packing}
    else:
        definitions = f"class PlannedTrainer(Trainer):\n{indented(_methods(sharding))}\n\n\n{_COLLATE}"
        names, batching = f"{names}, default_data_collator", {"data_collator": Code("collate")}
    trainer = call(
        "PlannedTrainer", model=Code("model"), args=Code("arguments"), train_dataset=Code("rows"), **batching
    )
    run = [f"trainer = {trainer}", "trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)"]
    imports = [*sharding.imports, "from datasets import load_from_disk", f"from transformers import {names}"]
    imports += tuning.imports(launch.runtime)
    imports += ["from loadmaster import PackedTrainerMixin"] if launch.oversize else []
    quantized = tuning.quantization(launch.runtime, dtype(launch.runtime.precision))
    options = call("dict", **kernel_arguments(launch), **sharding.loading, **quantized)
    loaded = f"{auto}.from_pretrained(name, **options)"
    changes = [*tuning.statements(launch.runtime, upcasts=sharding.upcasts), *sharding.after_loading]
    load = [f"model = {loaded}", *changes, "return model"] if changes else [f"return {loaded}"]
    return _PROGRAM.format(
        imports="\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line))),
        seq_len=launch.seq_len,
        arguments=call("dict", **_arguments(launch), **sharding.arguments),
        load=indented("\n".join([f"options = {options}", *load])),
        definitions=definitions,
        run=indented("\n".join([*run, *sharding.before_saving, "trainer.save_model()"])),
    )


def _methods(sharding: Sharding) -> str:
    methods = []
    if sharding.setup:
        body = ["super().__init__(*given, **options)", *sharding.setup]
        methods.append("def __init__(self, *given, **options):\n" + indented("\n".join(body)))
    if sharding.before_pass:
        body = [*sharding.before_pass, "return super().training_step(model, *given, **options)"]
        methods.append("def training_step(self, model, *given, **options):\n" + indented("\n".join(body)))
    return "\n\n".join(methods) or "pass"


def checkpointing(launch: Launch) -> dict[str, object]:
    """The arguments with which the model itself recomputes its layers."""
    if launch.layout.recompute != "full":
        return {"activation_checkpointing": False}
    # Only the non-reentrant form stops before a layer's last product.
    reentrant = not launch.runtime.stops_recompute_early
    return {"activation_checkpointing": True, "activation_checkpointing_kwargs": call("dict", use_reentrant=reentrant)}


def dtype(precision: str) -> Code:
    """PyTorch's name for a number format."""
    return Code({"fp32": "torch.float32", "fp16": "torch.float16"}.get(precision, "torch.bfloat16"))
