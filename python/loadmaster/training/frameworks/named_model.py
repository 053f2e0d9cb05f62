"""The model that a user names beside the file of a run."""

from msgspec.structs import replace

from loadmaster.models import Model

Size = tuple[str, int | None]
"""A flag or a key, and its value if the file has one."""


def as_run(model: Model, layers: Size, hidden: Size, mtp_layers: int, caveats: list[str]) -> Model:
    """The named model without the layers that the file leaves out, as a trial run of a large model does."""
    count, whole = layers[1], len(model.layer_order)
    if count and count < whole and hidden[1] in (None, model.hidden):
        caveats.append(f"it runs {count} layers, which are priced as the first of the {whole} of {model.name}")
        kinds = list(dict.fromkeys(order := model.layer_order[:count]))
        kept = tuple(model.layer_kinds[kind] for kind in kinds)
        model = replace(model, layer_kinds=kept, layer_order=tuple(map(kinds.index, order)))
    # Naming the wrong model is an easy slip, and changes every figure.
    for (name, stated), size in ((layers, len(model.layer_order)), (hidden, model.hidden)):
        if stated not in (None, size):
            caveats.append(f"{name} is {stated}, but it is priced with the {size} of {model.name}")
    return replace(model, mtp_layers=mtp_layers)
