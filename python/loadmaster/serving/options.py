"""The options that the functions of serving share."""

from loadmaster.options import Option, choice
from loadmaster.serving.goals import METRICS, parse_limits
from loadmaster.serving.job import Rules
from loadmaster.serving.solving import Effort
from loadmaster.words import parse_pairs

FLEET = Option("such as 256xA100+64xH100, or a cluster file", "FLEET")
LIMITS = Option(
    f"such as ttff=30s,cost=40, for any of {', '.join(METRICS)}", "METRIC=MOST,...", parse_limits, parse_pairs
)
RULES = choice("what prices a plan: our model, or the reference", Rules)
PRICING = Option("the workflow's price list, such as spot or reserved")
SEARCH_VARIANTS = Option("also choose among the variants that give the same output", metavar="")
EFFORT = choice("how long to search, where thorough is up to 16 times as long", Effort)
