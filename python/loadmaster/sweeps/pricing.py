"""The price list behind a serving sweep's costs, which its spec may have left to the workflow."""

from collections.abc import Iterable

from loadmaster.serving.workflow.spec import PRICING
from loadmaster.sweeps.notes import SEPARATOR
from loadmaster.sweeps.planners.planner import Arguments
from loadmaster.sweeps.rows import Row

_ENTRY = f"{PRICING}="


def with_pricing(fixed: str | None, arguments: Arguments) -> str | None:
    """The cell `fixed` of a point with these arguments."""
    pricing = getattr(arguments.get("workflow"), "settings", {}).get(PRICING)
    if pricing is None or "price_per_gpu_hour" in arguments:
        return fixed
    entries = fixed.split(SEPARATOR) if fixed else []
    return SEPARATOR.join([*(entry for entry in entries if not entry.startswith(_ENTRY)), _ENTRY + pricing])


def pricing_note(rows: Iterable[Row]) -> str | None:
    """For a table that shows the costs of these rows."""
    cells = dict.fromkeys(row["fixed"] or "" for row in rows if row.get("cost") is not None)
    entries = dict.fromkeys(entry for cell in cells for entry in cell.split(SEPARATOR) if entry.startswith(_ENTRY))
    names = " or ".join(entry.removeprefix(_ENTRY) for entry in entries)
    return f"Costs are at the workflow's {names} prices, where the fleet has none of its own." if names else None
