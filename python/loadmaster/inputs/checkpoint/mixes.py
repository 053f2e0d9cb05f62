"""The quantisations whose sizes can be estimated, and the names that files give to theirs.

A GGUF "mix" keeps the more sensitive tensors in a wider type. The choices are those of `llama-quantize`.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from loadmaster.records.errors import InputError
from loadmaster.records.units import shown
from loadmaster.records.words import fold, nearest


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


def _plain(type_name: str, file_format: str = "gguf") -> Mix:
    return Mix(type_name, type_name, file_format=file_format)


def _medium(type_name: str) -> Mix:
    return Mix(type_name, wider=dict.fromkeys(("value", "down"), (Wider("Q6_K", "ends and every third"),)))


_FIRST_EIGHTH_Q5 = (Wider("Q5_K", "first eighth"),)
_GROUPED_Q4 = Wider("Q4_K", "grouped")

# From largest to smallest.
MIXES = {
    "bf16": _plain("BF16", "safetensors"),
    "F16": _plain("F16"),
    "Q8_0": _plain("Q8_0"),
    "fp8": Mix("FP8", "BF16", {"embedding": (Wider("BF16"),)}, "safetensors"),
    "Q6_K": Mix("Q6_K"),
    "Q5_K_M": _medium("Q5_K"),
    "Q5_K_S": Mix("Q5_K"),
    "Q4_K_M": _medium("Q4_K"),
    "Q4_K_S": Mix("Q4_K", wider={"value": (Wider("Q5_K", "first four"),), "down": _FIRST_EIGHTH_Q5}),
    "Q4_0": Mix("Q4_0"),
    "IQ4_XS": Mix("IQ4_XS", wider={"value": (Wider("Q5_K", "grouped"),), "down": _FIRST_EIGHTH_Q5}),
    "Q3_K_L": Mix("Q3_K", wider=dict.fromkeys(("value", "down", "output"), (Wider("Q5_K"),))),
    "Q3_K_M": Mix(
        "Q3_K",
        wider={
            "value": (Wider("Q5_K", "first two"), Wider("Q4_K")),
            "down": (Wider("Q5_K", "first sixteenth"), Wider("Q4_K")),
            "output": (Wider("Q4_K"),),
        },
    ),
    "Q3_K_S": Mix("Q3_K"),
    "Q2_K": Mix(
        "Q2_K", wider={"value": (_GROUPED_Q4, Wider("Q3_K")), "down": (Wider("Q3_K"),), "output": (Wider("Q3_K"),)}
    ),
}
_ALIASES = {"q4_k": "q4_k_m", "q5_k": "q5_k_m", "q3_k": "q3_k_m", "fp16": "f16", "bfloat16": "bf16", "fp32": "f32"}

# general.file_type, which is llama.cpp's llama_ftype. Its gaps are types that were dropped.
_FILE_TYPES = {
    **dict(enumerate(("F32", "F16", "Q4_0", "Q4_1"))),
    **dict(enumerate(("Q8_0", "Q5_0", "Q5_1", "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M"), 7)),
    **dict(enumerate(("Q5_K_S", "Q5_K_M", "Q6_K", "IQ2_XXS", "IQ2_XS", "Q2_K_S", "IQ3_XS", "IQ3_XXS", "IQ1_S"), 16)),
    **dict(enumerate(("IQ4_NL", "IQ3_S", "IQ3_M", "IQ2_S", "IQ2_M", "IQ4_XS", "IQ1_M", "BF16"), 25)),
    **dict(enumerate(("TQ1_0", "TQ2_0", "MXFP4_MOE", "NVFP4", "Q1_0"), 36)),
}
_IN_NAME = re.compile(r"(?:^|[-._])((?:UD-)?[IT]?Q\d(?:_[A-Z0-9]{1,3}){1,2})$", re.IGNORECASE | re.ASCII)


def quantisations() -> tuple[str, ...]:
    """The quantisations that `Checkpoint.from_model` takes, from largest to smallest."""
    return tuple(MIXES)


def find_mix(quantisation: object) -> str:
    """Its spelling in `MIXES`."""
    for name in MIXES:
        if isinstance(quantisation, str) and is_same(name, quantisation):
            return name
    raise InputError(f"sizes cannot be estimated for {shown(quantisation)}: {nearest(quantisation, MIXES)}")


def is_same(one: str, other: str) -> bool:
    """Whether two names mean one quantisation."""
    return len({_ALIASES.get(folded, folded) for folded in (fold(one), fold(other))}) == 1


def check_stored_as(stored: str, wanted: str | None, what: str) -> None:
    """Refuses a quantisation that was asked for and is not the one that `what` has."""
    if wanted is not None and not is_same(stored, wanted):
        raise InputError(f"{what} is stored as {shown(stored)}, not {shown(wanted)}: leave the quantisation out")


def name_of_file_type(file_type: object) -> str:
    """The quantisation that a GGUF's `general.file_type` stands for; empty if unknown."""
    return _FILE_TYPES.get(file_type, "") if isinstance(file_type, int) else ""


def quantisation_in(model_name: str) -> str:
    """The quantisation that ends a GGUF's name; empty if none does."""
    found = _IN_NAME.search(model_name)
    return found[1].upper() if found else ""
