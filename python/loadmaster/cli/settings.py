"""The flags that say how a training step is run, each with its help."""

from loadmaster.records.recipe import CHOICES

SETTINGS = {
    **{name: ", ".join(choices) for name, choices in CHOICES.items()},
    "overlap": "yes or no: whether traffic runs beside computation",
    "expert_imbalance": "tokens on the busiest expert rank over the mean",
    "image_patches": "patches that the vision tower encodes for each row (default 0)",
}
