"""The options that the functions of batches share."""

from typing import Literal

from loadmaster import limits
from loadmaster.batches.samples import checked_caps
from loadmaster.options import Option, choice, count

Effort = Literal["default", "thorough"]
Oversize = Literal["error", "alone", "drop", "truncate", "split"]

CAPACITY = count("tokens in a row", most=limits.SAMPLE_TOKENS)
EFFORT = choice("how long to search for fewer rows", Effort)
MAX_SAMPLES = count("the most samples in a row", most=limits.SAMPLES)
MULTIPLE = count("round each sample up to a multiple, such as 2 * cp", most=limits.SAMPLE_TOKENS)
OVERSIZE = choice("for a sample longer than a row", Oversize)
BUDGETS = Option("further caps on each row", read=lambda budgets, _: dict(checked_caps(budgets)))
