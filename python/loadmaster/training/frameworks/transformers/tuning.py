"""What fine-tuning adds to the `Trainer` program: PEFT's adapters, bitsandbytes' formats and frozen parts."""

from collections.abc import Iterator

from loadmaster.models.modules import EXPERTS, ROUTER
from loadmaster.training.frameworks.python_code import Code, call
from loadmaster.training.runtime import RuntimeConfig

OPTIMIZERS: dict[str, dict[str, object]] = {
    "adamw": {"optim": "adamw_torch_fused"},
    "adamw-8bit": {"optim": "adamw_bnb_8bit"},
    "sgd": {"optim": "sgd", "optim_args": "momentum=0.9"},
    "adafactor": {"optim": "adafactor"},
}
"""The arguments that choose each."""

_TENSORS = {EXPERTS: (".experts.gate_up_proj", ".experts.down_proj"), ROUTER: (".gate.weight",)}
_LAYERS = "layers = next(part for part in model.get_decoder().modules() if isinstance(part, torch.nn.ModuleList))"
_FREEZE = {
    "embeddings": """\
for part in model.get_decoder().modules():
    if isinstance(part, torch.nn.Embedding):
        part.requires_grad_(False)""",
    "head": "model.get_output_embeddings().weight.requires_grad_(False)",
    "vision": """\
language = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
for weight in set(model.parameters()) - language:
    weight.requires_grad_(False)""",
}
_NAMED = """\
# Whole paths, since PEFT would also find these names in a vision tower and among routed experts.
starts = tuple(f"{{path}}." for path, part in model.named_modules() if part in set(layers{rest}))

def named(parts, *ends):
    return [path for path, _ in parts if path.startswith(starts) and path.endswith(ends)]
"""
_SHARE_INPUTS = """\
# Otherwise every adapter keeps a copy of its input.
for part in model.modules():
    if hasattr(part, "cast_input_dtype_enabled"):
        part.cast_input_dtype_enabled = False"""
_SKIP_BACKWARD = """\
# Recomputation would ask for the embeddings' gradient, and so for a backward pass through the frozen layers.
model.enable_input_require_grads = lambda: None"""
_UPCAST = """\
for weight in model.parameters():
    if weight.requires_grad:
        weight.data = weight.data.float()"""
_NARROW = """\
# Autocast would leave their outputs in fp32, and keep a copy for each product that reads one.
for part in model.modules():
    if isinstance(part, torch.nn.Embedding) or "Norm" in type(part).__name__:
        part.register_forward_hook(lambda part, given, output: output.to({working}))"""


def imports(runtime: RuntimeConfig) -> list[str]:
    """Those that the statements and arguments below need."""
    peft = ["from peft import LoraConfig, get_peft_model"] if runtime.lora_rank else []
    return peft if runtime.quantization == "none" else [*peft, "from transformers import BitsAndBytesConfig"]


def quantization(runtime: RuntimeConfig, working: Code) -> dict[str, object]:
    """The arguments of `from_pretrained` that quantize the model. FSDP shards only what is stored as floats."""
    four_bits = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": working, "quant_storage": working}
    options: dict[str, dict[str, object]] = {
        "nf4": {"load_in_4bit": True, **{f"bnb_4bit_{name}": value for name, value in four_bits.items()}},
        "int8": {"load_in_8bit": True},
    }
    chosen = options.get(runtime.quantization)
    return {"quantization_config": call("BitsAndBytesConfig", **chosen)} if chosen else {}


def statements(runtime: RuntimeConfig, *, upcasts: bool) -> Iterator[str]:
    """What turns the loaded `model` into the one that was priced."""
    if runtime.lora_rank or runtime.freeze_layers:
        yield _LAYERS
    if runtime.freeze_layers and runtime.stops_recompute_early:
        yield _SKIP_BACKWARD
    if runtime.lora_rank:
        yield _NAMED.format(rest=f"[{runtime.freeze_layers}:]" if runtime.freeze_layers else "")
        yield f"adapters = {_adapters(runtime)}"
        # DeepSpeed keeps the fp32 copy itself.
        yield f"model = get_peft_model(model, adapters, autocast_adapter_dtype={upcasts})"
        yield _SHARE_INPUTS
        return
    yield from (_FREEZE[part] for part in runtime.freeze)
    if runtime.freeze_layers:
        yield f"layers[:{runtime.freeze_layers}].requires_grad_(False)"
    if upcasts:
        yield _UPCAST


def under_autocast(runtime: RuntimeConfig, working: Code) -> list[str]:
    """What makes a model with fp32 weights keep the activations that it would under FSDP. Adapters need nothing."""
    return [_NARROW.format(working=working)] if not runtime.lora_rank and runtime.precision != "fp32" else []


def _adapters(runtime: RuntimeConfig) -> Code:
    def named(parts: str, ends: list[str]) -> Code:
        quoted = ", ".join(f'"{end}"' for end in ends)
        return Code(f"named(model.named_{parts}(), {quoted})" if ends else "[]")

    rank, targets = runtime.lora_rank, runtime.lora_targets
    options: dict[str, object] = {"target_modules": named("modules", [f".{x}" for x in targets if x not in _TENSORS])}
    if tensors := [end for name in targets for end in _TENSORS.get(name, ())]:
        options["target_parameters"] = named("parameters", tensors)
    if EXPERTS in targets:
        # That tensor is two projections.
        options |= {f"{kind}_pattern": {"experts.gate_up_proj": 2 * rank} for kind in ("rank", "alpha")}
    return call("LoraConfig", task_type="CAUSAL_LM", r=rank, lora_alpha=rank, lora_dropout=0.0, **options)
