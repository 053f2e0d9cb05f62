"""Measured latency and power for each stage, GPU and number of devices, from a table or from a list of rows."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from loadmaster.errors import InputError, naming, warn
from loadmaster.files import file_label, read_table
from loadmaster.serving.workflow import fields
from loadmaster.serving.workflow.spec import Measurement
from loadmaster.units import parse_count, shown
from loadmaster.words import fold, nearest

_COLUMNS = Measurement.__struct_fields__
_REQUIRED = ("stage", "gpu", "devices", "latency_s")
_MOST_WARNINGS = 20
# Left unread, such a figure would change the plan without leaving a gap in it.
_OTHER_UNIT = re.compile(r"(first_latency|first_power)(_(ms|us|secs?|seconds|min|[km]w|watts?))?")
_LEAST = {"latency_s": fields.SHORTEST_S, "first_latency_s": fields.SHORTEST_S, "power_w": 0, "first_power_w": 0}


def read_profiles(path: Path) -> list[Measurement]:
    """The rows of a CSV file."""
    table = read_table(path, columns=_COLUMNS, required=_REQUIRED, most_rows=fields.MAX_ROWS)
    for column in table.other_columns:
        figure = _OTHER_UNIT.fullmatch(fold(column))
        own = figure and f"{figure[1]}_{'w' if 'power' in figure[1] else 's'}"
        if own and all(row.text(own) is None for row in table.rows):
            raise InputError(f"{file_label(path)}: the column {shown(column)} must be {own}: convert it, and rename it")
    for column in table.other_columns[:_MOST_WARNINGS]:
        warn(f"{file_label(path)}: the column {shown(column)} is not read: {nearest(column, _COLUMNS)}")
    cells = {
        row.where: {
            **{column: row.text(column) for column in ("stage", "gpu", "note")},
            "devices": row.count("devices"),
            **{column: row.number(column) for column in _LEAST},
        }
        for row in table.rows
    }
    return _measurements(cells)


def parse_profiles(listed: object) -> list[Measurement]:
    """The rows of a list of mappings."""
    rows = fields.parse_list(listed, "profiles", most=fields.MAX_ROWS)
    return _measurements({f"profiles, row {number}": row for number, row in enumerate(rows, start=1)})


def overlaid(old: Iterable[Measurement], new: Iterable[Measurement]) -> list[Measurement]:
    """Both sets of rows, with a new row in place of an old one for the same replica."""
    rows = list({_replica(row): row for row in (*old, *new)}.values())
    if len(rows) > fields.MAX_ROWS:
        raise InputError(f"the profiles may have at most {fields.MAX_ROWS:,} rows, not {len(rows):,} with the base's")
    return rows


def _replica(row: Measurement) -> tuple[str, str, int]:
    return fold(row.stage), fold(row.gpu), row.devices


def _measurements(rows: Mapping[str, object]) -> list[Measurement]:
    measurements = []
    first_seen: dict[tuple[str, str, int], str] = {}
    for where, row in rows.items():
        entries = fields.stated(row, _COLUMNS, where)
        with naming(where):
            measured = _measurement(entries)
            if (earlier := first_seen.setdefault(_replica(measured), where)) != where:
                raise InputError(
                    f"stage {measured.stage!r} on {measured.devices}x{measured.gpu} is also in "
                    f"{earlier.rpartition(', ')[2]}: keep one"
                )
        measurements.append(measured)
    return measurements


def _measurement(entries: Mapping[str, Any]) -> Measurement:
    fields.require(entries, *_REQUIRED)
    fields.check_power(entries)
    return Measurement(
        stage=fields.parse_name(entries["stage"], "stage"),
        gpu=fields.parse_name(entries["gpu"], "gpu"),
        devices=parse_count(entries["devices"], "devices", most=fields.MAX_DEVICES),
        note=fields.parse_note(entries.get("note")),
        **{key: fields.parse_amount(entries[key], key, least=low) for key, low in _LEAST.items() if key in entries},
    )
