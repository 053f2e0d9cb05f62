"""States in torchtitan's config what a model's own config says beyond its shapes."""

from collections.abc import Iterator, Mapping

from loadmaster.models import Model
from loadmaster.models.design import Design, Rotary
from loadmaster.training.frameworks.python_code import Code, call
from loadmaster.training.frameworks.torchtitan.matching import Match

_SCALINGS = {"llama3": ("llama3",), "deepseek_v3": ("yarn",), "gpt_oss": ("yarn",), "qwen3": ()}
"""The scalings that each package has in full. YaRN also changes the attention's scale, which the rest leave out."""


def statements(model: Model, match: Match, seq_len: int) -> Iterator[Code]:
    """Calls of `state`, each for all the configs of one kind in the model."""
    design = model.design or Design()
    rope: Mapping[str, object] = {"max_seq_len": seq_len} | _rotary(design.rotary, match)
    by_kind = {"RoPE": rope, "RMSNorm": {"eps": design.norm_eps}}
    if (router := design.router) and match.builder.package == "qwen3":
        by_kind["TokenChoiceTopKRouter"] = {"route_norm": router.normalized}
    if router and match.builder.package == "deepseek_v3" and _is_whole(design):
        grouped = router.groups > 1
        by_kind["TokenChoiceTopKRouter"] = {
            "score_func": router.score,
            "route_norm": router.normalized,
            "route_scale": router.scale,
            "num_expert_groups": router.groups if grouped else Code("None"),
            "num_limited_groups": router.top_groups if grouped else Code("None"),
        }
    if match.builder.package == "deepseek_v3" and design.rotary:
        by_kind["deepseek_v3.Attention"] = {"mscale": design.rotary.mscale_all_dim}
    for kind, fields in by_kind.items():
        if known := {name: value for name, value in fields.items() if value is not None}:
            yield call("state", kind=Code(f"{kind}.Config"), **known)


def departures(model: Model, match: Match) -> Iterator[str]:
    """What the model will not compute as its config says."""
    design, package = model.design or Design(), match.builder.package
    if not _is_whole(design) and not match.exact:
        yield (
            f"the model's config has no rope_theta or no rms_norm_eps, so it takes what is missing, and any routing, "
            f"from torchtitan's {package} {match.flavour.name}"
        )
    rotary = design.rotary or Rotary()
    if rotary.scaling and rotary.scaling not in _SCALINGS[package]:
        yield f"torchtitan's {package} has no {rotary.scaling} scaling of positions, which is left out"
    if rotary.share != 1:
        yield "torchtitan rotates the whole of each head"
    if design.activation not in (None, "silu", "swish"):
        yield f"torchtitan's {package} has SiLU in place of {design.activation}"
    if model.dropout:
        yield "torchtitan's models have no dropout"


def _is_whole(design: Design) -> bool:
    """A config that leaves these out gives only sizes, so its silence on the rest means nothing."""
    return bool(design.norm_eps and design.rotary and design.rotary.base)


def _rotary(rotary: Rotary | None, match: Match) -> dict[str, object]:
    if rotary is None or rotary.base is None:
        return {}
    fields: dict[str, object] = {"theta": rotary.base}
    if rotary.scaling not in _SCALINGS[match.builder.package]:
        return fields | {"scaling": "none"}
    if rotary.scaling == "llama3":
        original = {"original_max_position_embeddings": rotary.original_positions}
        return fields | {"scaling": "llama", "scaling_factor": rotary.factor} | original
    fields |= {"scaling": "yarn", "rope_factor": rotary.factor, "original_seq_len": rotary.original_positions}
    return fields | {"beta_fast": rotary.beta_fast, "beta_slow": rotary.beta_slow, "truncate": rotary.truncate}
