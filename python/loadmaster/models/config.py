"""From a Hugging Face config to the fields of a model."""

import re
from collections.abc import Mapping
from typing import Any

from loadmaster.errors import InputError
from loadmaster.models.config_layers import read_layers
from loadmaster.models.design_fields import read_design
from loadmaster.models.families import FAMILIES, with_family_defaults
from loadmaster.models.fields import TEXT_SECTIONS, Fields
from loadmaster.models.guess import guess_traits, refuse_unread_sizes
from loadmaster.models.layers import VisionTower
from loadmaster.models.limits import MAX_HIDDEN, MAX_MTP_LAYERS
from loadmaster.models.refusals import refuse_unpriceable
from loadmaster.models.traits import Traits, is_on
from loadmaster.models.vision import MULTIMODAL, guess_tower
from loadmaster.units import shown

# Classification and summary heads have dropouts of their own, which language modelling never runs.
_DROPOUT = re.compile(r"(?!classifier|summary).*(dropout|dropout_prob|dropout_rate|pdrop)")


def read_config(values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Every field of a `Model` but its name, and what had to be guessed or left out."""
    config, caveats = Fields(values), list[str]()
    family = config.text("model_type")
    text, traits = _language_model(config, family, caveats)
    guessed = bool(caveats) or config.has("audio_config") or (config.has("vision_config") and family not in MULTIMODAL)
    hidden, vocab = text.size("hidden_size", most=MAX_HIDDEN), text.size("vocab_size")
    layer_kinds, layer_order = read_layers(text, traits)
    reserved = traits.reserved_positions
    if traits.indexer:
        caveats.append("its sparse attention is priced as full attention, which overstates long sequences")
    if config.has("audio_config"):
        caveats.append("its audio encoder is left out")
    design = read_design(text, traits)
    if design.activation is None and isinstance(written := text.get("hidden_act"), str):
        caveats.append(f"its activation is {shown(written)}, which is no name that an export can state")
    shape = {
        "family": family or "unknown",
        "hidden": hidden,
        "vocab": vocab,
        "tied": _is_tied(config, text, family),
        "layer_kinds": layer_kinds,
        "layer_order": layer_order,
        "learned_positions": 0 if reserved is None else text.size("max_position_embeddings") + reserved,
        "dropout": any(text.number(name, most=1) for name, _ in text.items() if _DROPOUT.fullmatch(name)),
        "other_parameters": traits.outer_norms * traits.norm_vectors * hidden + is_on(traits.head_bias, text) * vocab,
        "mtp_layers": text.count("num_nextn_predict_layers", most=MAX_MTP_LAYERS),
        "vision": _vision_tower(config, family, hidden, caveats),
        "design": design,
        "guessed": guessed,
    }
    return shape, caveats


def _language_model(config: Fields, family: str, caveats: list[str]) -> tuple[Fields, Traits]:
    """The section that describes the language model, with its family's defaults, and that family's traits."""
    text = next((config.section(name) for name in TEXT_SECTIONS if config.has(name)), config)
    text_family = text.text("model_type") or family
    if text_family in MULTIMODAL:
        text_family = MULTIMODAL[text_family].text_family
    entry = FAMILIES.get(text_family)
    if text is not config:
        refuse_unpriceable(family, config, known=True)
    refuse_unpriceable(family, text, known=entry is not None)
    if entry is None:
        traits, guesses = guess_traits(text)
        refuse_unread_sizes(family, text, traits)
        unknown = f"the family {text_family!r} is unknown" if text_family else "model_type is missing"
        caveats.append(f"{unknown}, so the model is read by its fields, {guesses}")
    else:
        traits = entry if isinstance(entry, Traits) else entry(text)
        if family and family != text_family and family not in MULTIMODAL:
            caveats.append(f"the family {family!r} is unknown, but its language model is a {text_family!r}")
    return with_family_defaults(text, text_family, traits, nested=text is not config), traits


def _is_tied(config: Fields, text: Fields, family: str) -> bool:
    inner = text.flag("tie_word_embeddings")
    if (multimodal := MULTIMODAL.get(family)) is None:
        return config.flag("tie_word_embeddings", inner)
    outer = config.with_defaults({"tie_word_embeddings": multimodal.tied}).flag("tie_word_embeddings")
    return {"outer": outer, "text": inner, "either": outer or inner}[multimodal.ties]


def _vision_tower(config: Fields, family: str, text_hidden: int, caveats: list[str]) -> VisionTower | None:
    multimodal = MULTIMODAL.get(family)
    if not config.has("vision_config"):
        if multimodal:
            caveats.append("vision_config is missing, so only the language model is counted")
        return None
    vision = config.section("vision_config")
    if multimodal:
        return multimodal.tower(config, vision, text_hidden)
    try:
        tower = guess_tower(vision, text_hidden)
    except InputError as error:
        caveats.append(f"its vision tower is left out, because {error}")
        return None
    caveats.append("its vision tower is read as a plain vision transformer with a two-layer projector")
    return tower
