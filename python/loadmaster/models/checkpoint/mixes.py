"""The quantizations whose sizes can be estimated, and the names that files give to theirs.

A GGUF "mix" keeps the more sensitive tensors in a wider type. The choices are those of `llama-quantize`.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from loadmaster.errors import InputError
from loadmaster.units import shown
from loadmaster.words import fold, nearest


class Wider(NamedTuple):
    """A type for some layers of one kind of tensor."""

    type: str
    where: str = "all"
    """A key of `estimate.py`'s layer rules."""


class Mix(NamedTuple):
    """The type of each matrix of a model."""

    type: str
    """Of all that the other fields do not name."""
    head: str = "Q6_K"
    wider: Mapping[str, tuple[Wider, ...]] = {}
    """By kind of tensor. The first that applies is used."""
    file_format: str = "gguf"
    stacked: str = ""
    """Of tensors with three dimensions, if they have a type of their own."""
    output_among_eight: str = ""
    """Of attention's output in a model of exactly eight experts, in place of `wider`'s; by default `type`."""


def _plain(type_name: str, file_format: str = "gguf") -> Mix:
    return Mix(type_name, type_name, file_format=file_format)


def _k_mix(type_name: str, **wider: tuple[Wider, ...]) -> Mix:
    return Mix(type_name, wider=wider, output_among_eight="Q5_K")


_SPREAD_Q6 = (Wider("Q6_K", "ends and every third"),)
_FIRST_EIGHTH_Q5 = (Wider("Q5_K", "first eighth"),)
_ALL_Q3, _ALL_Q4 = (Wider("Q3_K"),), (Wider("Q4_K"),)

# From largest to smallest.
_RANKED = {
    "F16": _plain("F16"),
    "bf16": _plain("BF16", "safetensors"),
    "Q8_0": _plain("Q8_0"),
    "fp8": Mix("FP8", "BF16", {"embedding": (Wider("BF16"),)}, "safetensors"),
    "Q6_K": Mix("Q6_K"),
    "Q5_K_M": _k_mix("Q5_K", value=_SPREAD_Q6, down=_SPREAD_Q6),
    "Q5_K_S": _k_mix("Q5_K"),
    "Q4_K_M": _k_mix("Q4_K", value=_SPREAD_Q6, down=_SPREAD_Q6),
    "Q4_K_S": _k_mix("Q4_K", value=(Wider("Q5_K", "first four"),), down=_FIRST_EIGHTH_Q5),
    "Q4_0": Mix("Q4_0"),
    "IQ4_XS": _k_mix("IQ4_XS", value=(Wider("Q5_K", "grouped"),), down=_FIRST_EIGHTH_Q5),
    "Q3_K_L": Mix("Q3_K", wider=dict.fromkeys(("value", "down", "output"), (Wider("Q5_K"),))),
    "Q3_K_M": _k_mix(
        "Q3_K",
        value=(Wider("Q5_K", "first two"), *_ALL_Q4),
        down=(Wider("Q5_K", "first sixteenth"), *_ALL_Q4),
        output=_ALL_Q4,
    ),
    "Q3_K_S": _k_mix("Q3_K"),
    "Q2_K": _k_mix("Q2_K", value=(Wider("Q4_K", "grouped"), *_ALL_Q3), down=_ALL_Q3, output=_ALL_Q3),
}
# Only experts shrink in this one, so it has no place in that order.
MIXES = _RANKED | {"MXFP4_MOE": Mix("Q8_0", "Q8_0", stacked="MXFP4")}
_ALIASES = {"q4_k": "q4_k_m", "q5_k": "q5_k_m", "q3_k": "q3_k_m", "fp16": "f16", "bfloat16": "bf16", "fp32": "f32"}
_ALIASES["mxfp4"] = "mxfp4_moe"

# general.file_type, which is llama.cpp's llama_ftype. Its gaps are types that were dropped.
_FILE_TYPES = {
    **dict(enumerate(("F32", "F16", "Q4_0", "Q4_1"))),
    **dict(enumerate(("Q8_0", "Q5_0", "Q5_1", "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M"), 7)),
    **dict(enumerate(("Q5_K_S", "Q5_K_M", "Q6_K", "IQ2_XXS", "IQ2_XS", "Q2_K_S", "IQ3_XS", "IQ3_XXS", "IQ1_S"), 16)),
    **dict(enumerate(("IQ4_NL", "IQ3_S", "IQ3_M", "IQ2_S", "IQ2_M", "IQ4_XS", "IQ1_M", "BF16"), 25)),
    **dict(enumerate(("TQ1_0", "TQ2_0", "MXFP4_MOE", "NVFP4", "Q1_0", "Q2_0", "F8_E4M3"), 36)),
}
_IN_NAME = re.compile(r"(?:^|[-._])((?:UD-)?[IT]?Q\d(?:_[A-Z0-9]{1,3}){1,2})$", re.IGNORECASE | re.ASCII)


def quantizations() -> tuple[str, ...]:
    """The usual quantizations, whose sizes can be estimated, from largest to smallest."""
    return tuple(_RANKED)


def find_mix(quantization: object) -> str:
    """Its spelling in `MIXES`."""
    for name in MIXES:
        if isinstance(quantization, str) and is_same(name, quantization):
            return name
    raise InputError(f"sizes cannot be estimated for {shown(quantization)}: {nearest(quantization, MIXES)}")


def is_same(one: str, other: str) -> bool:
    """Whether two names mean one quantization."""
    return len({_ALIASES.get(folded, folded) for folded in (fold(one), fold(other))}) == 1


def check_stored_as(stored: str, wanted: str | None, what: str) -> None:
    """Refuses a quantization that was asked for and is not the one that `what` has."""
    if wanted is not None and not is_same(stored, wanted):
        raise InputError(f"{what} is stored as {shown(stored)}, not {shown(wanted)}: leave the quantization out")


def name_of_file_type(file_type: object) -> str:
    """The quantization that a GGUF's `general.file_type` stands for; empty if unknown."""
    return _FILE_TYPES.get(file_type, "") if isinstance(file_type, int) else ""


def quantization_in(model_name: str) -> str:
    """The quantization that ends a GGUF's name; empty if none does."""
    found = _IN_NAME.search(model_name)
    return found[1].upper() if found else ""
