"""The source of the function that gives torchtitan its model."""

from collections.abc import Iterator

from loadmaster.training.frameworks.degrees import degrees
from loadmaster.training.frameworks.features import has_experts
from loadmaster.training.frameworks.launch import Launch
from loadmaster.training.frameworks.python_code import Code, call, indented
from loadmaster.training.frameworks.torchtitan.design import statements
from loadmaster.training.frameworks.torchtitan.matching import Match

_STATE = """
def state(kind, **fields):
    for _, config, _, _ in spec.model.traverse(kind):
        for name, value in fields.items():
            setattr(config, name, value)
"""


def uses_deepep(launch: Launch) -> bool:
    """torchtitan refuses that dispatcher where no tokens travel."""
    return launch.runtime.dispatcher == "deepep" and degrees(launch).ep > 1


def model_spec(launch: Launch, match: Match) -> str:
    """The function `model_spec()`."""
    kernels = {"attn_backend": _attention(launch)}
    if has_experts(launch.model):
        kernels["moe_comm_backend"] = "deepep" if uses_deepep(launch) else "standard"
    depths = {"num_mtp_layers": launch.model.mtp_layers} if launch.model.mtp_layers else {}
    registry = call(f"{match.builder.package}.model_registry", flavor=match.flavour.name, **kernels, **depths)
    lines = [f"spec = {registry}"]
    if not match.exact:
        lines += _resized(launch, match, kernels)
    lines += [_STATE, *statements(launch.model, match, launch.seq_len)]
    if launch.runtime.precision == "fp8":
        lines += [f"spec.model = {config}.build().convert(spec.model)" for config in _converters(launch)]
    return "def model_spec():\n" + indented("\n".join([*lines, "return spec"]))


def _attention(launch: Launch) -> str:
    if launch.runtime.attention != "flash3":
        return "flex"
    # Both reach the kernel of the GPU's generation, but only FlexAttention splits a row over GPUs.
    return "varlen" if degrees(launch).cp == 1 else "flex_flash"


def _resized(launch: Launch, match: Match, kernels: dict[str, str]) -> Iterator[str]:
    model, builder = launch.model, match.builder
    attention = model.layers[0].attention
    rotary_width = attention.latent.rope_dim if attention.latent else attention.head_dim
    yield 'spec.flavor = "resized"'
    yield "model, last = spec.model, spec.model.layers[-1]"
    yield f"model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = {model.vocab}"
    yield f"model.dim = model.tok_embeddings.embedding_dim = model.lm_head.in_features = {model.hidden}"
    yield "model.norm.normalized_shape = model.dim"
    if builder.package != "qwen3":  # Only there does the head's first value not depend on its width.
        yield f"model.lm_head.param_init = {builder.package}._output_linear_init(model.dim)"
    rope = Code(f"replace(last.attention.rope, dim={rotary_width})")
    layers = call(f"{builder.package}.{builder.function}", **match.sizes, **kernels, **builder.inherited, rope=rope)
    yield f"model.layers = {layers}"
    if model.mtp_layers:
        arguments = f"model.layers[-1], dim=model.dim, num_mtp_layers={model.mtp_layers}"
        yield f"model.mtp_layers = deepseek_v3._build_mtp_layers({arguments})"


def _converters(launch: Launch) -> Iterator[Code]:
    yield call("Float8LinearConverter.Config", filter_fqns=["lm_head", "router.gate"], model_compile_enabled=True)
    if has_experts(launch.model):
        yield call("Float8GroupedExpertsConverter.Config", model_compile_enabled=True)
