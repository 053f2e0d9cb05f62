"""The variants of a workflow that a search chooses among."""

import contextlib
import itertools
import math
from collections.abc import Iterable

from loadmaster.records.errors import InputError
from loadmaster.records.words import parse_choice
from loadmaster.serving.job import Job

Choices = tuple[tuple[str, str], ...]

_MOST_COMBINATIONS = 256


def variants_of(job: Job, searched: object) -> dict[Choices, Job]:
    """The job under each combination of choices, with its own first. `searched` is a flag, or names of variants."""
    variants = {name: choices for name, choices in job.workflow.variants.items() if name != "pricing"}
    if searched is None or isinstance(searched, bool):
        names = list(job.workflow.searchable) if searched else []
    else:
        written = searched if isinstance(searched, Iterable) and not isinstance(searched, str) else [searched]
        if not variants and written:
            raise InputError(f"workflow {job.workflow.name!r} has no variants to search")
        names = list(dict.fromkeys(parse_choice(name, "a variant to search", variants) for name in written))
    if (count := math.prod(len(variants[name]) for name in names)) > _MOST_COMBINATIONS:
        raise InputError(f"{', '.join(names)} make {count:,} combinations: search at most {_MOST_COMBINATIONS}")
    own = tuple((name, str(job.workflow.settings[name])) for name in names)
    jobs = {own: job}
    for combination in itertools.product(*(variants[name] for name in names)):
        if (choices := tuple(zip(names, combination, strict=True))) != own:
            # Not every combination can be run: fused stages may have no GPU in common.
            with contextlib.suppress(InputError):
                jobs[choices] = job.varied(dict(choices))
    return jobs


def in_words(choices: Choices) -> str:
    """Such as `upscaler=on hf_vae=fused`."""
    return " ".join(f"{name}={choice}" for name, choice in choices)
