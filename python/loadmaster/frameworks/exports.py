"""A launch as the text that its framework takes."""

from importlib import import_module

from loadmaster.frameworks.launch import Export, Launch
from loadmaster.records.errors import InputError, warn


def export(launch: Launch) -> str:
    """Raises InputError for what the framework lacks, and warns of each way in which the run will differ."""
    text, departures = _written(launch)
    for departure in departures:
        warn(f"the export for {launch.framework} differs from the plan: {departure}")
    return text


def why_no_export(launch: Launch) -> str | None:
    """What `export` would raise. The writer itself is asked, so there is no second list of what it refuses."""
    try:
        _written(launch)
    except InputError as error:
        return str(error)
    return None


def _written(launch: Launch) -> Export:
    """Only the writer that is needed is imported."""
    written: Export = import_module(f"loadmaster.frameworks.{launch.framework.name}.writing").write(launch)
    return written
