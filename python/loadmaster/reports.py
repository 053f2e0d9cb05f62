"""Saved results: opened again, and as a web page."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import loadmaster
from loadmaster.errors import COMMAND, InputError, naming
from loadmaster.files import as_path, file_label
from loadmaster.files.documents import read_saved
from loadmaster.files.writing import Kind, check_output, head, write_whole
from loadmaster.registry import PLANNERS
from loadmaster.results.result import Result
from loadmaster.units import shown

_FOOTER = re.compile(rb"<footer>Made with loadmaster [^<]*</footer></main></body>\s*</html>\s*\Z")
_TABLE_SUFFIXES = (".csv", ".parquet")
# What users type. The parser's complaint alone would send them to mend the file.
_INPUT_SUFFIXES = (".sh", ".log", ".out", ".yaml", ".yml")


def load_plan(source: str | os.PathLike[str] | Mapping[str, Any], /) -> Any:
    """The plan that `plan.save` wrote to a file, or that `plan.to_dict` gave, in the class that was saved.

    Nothing is planned again.
    """
    if isinstance(source, Mapping):
        return _plan(source)
    path = as_path(source, "a plan, if it is not a mapping,")
    saved = _read(path, _TABLE_SUFFIXES, "A table is no plan: open a sweep's with Sweep.load")
    with naming(file_label(path)):
        return _plan(saved)


def report(result: object, path: str | os.PathLike[str] | None = None) -> str:
    """One self-contained HTML page, with the answer first and then the evidence.

    Args:
        result: Any result that can be saved, its `to_dict()`, or the path of its file.
        path: If given, the page is also written there, whole or not at all. It replaces only an earlier report.
    """
    # Here, so that only a program that makes reports pays for loading Jinja2 and the charts.
    from loadmaster.results.html import as_html

    if path is not None:
        check_report_path(as_path(path, "path"), result)
    html = as_html(_result(result)._view(detail=True), COMMAND.get())
    if path is not None:
        write_whole(path, html.encode())
    return html


def check_report_path(path: Path, *in_use: object) -> None:
    """Refuses a file that cannot be written, that one of `in_use` names, or that is no earlier report."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"cannot write {file_label(path)}: a report is a web page, so end its name in .html")
    check_output(path, Kind("a report", _is_report), in_use)


def _is_report(path: Path) -> bool:
    return head(path).startswith(b"<!doctype html>") and bool(_FOOTER.search(path.read_bytes()))


def _read(path: Path, other_suffixes: tuple[str, ...], advice: str) -> Mapping[str, Any]:
    try:
        return saved if isinstance(saved := read_saved(path), Mapping) else {}
    except InputError as error:
        if path.suffix.lower() in other_suffixes:
            raise InputError(f"{error}. {advice}") from None
        raise


def _format(saved: Mapping[str, Any]) -> str:
    """Without its number."""
    if not isinstance(written := saved.get("format"), str):
        raise InputError("not a saved plan: it has no format, such as 'loadmaster.training/1'")
    return written.partition("/")[0]


def _plan(saved: Mapping[str, Any]) -> Any:
    classes = {f"loadmaster.{kind}": name for planner in PLANNERS.values() for kind, name in planner.formats.items()}
    if (kind := _format(saved)) == "loadmaster.sweep":
        raise InputError("it is a sweep's table and no plan: open it with Sweep.load")
    if kind not in classes:
        known = ", ".join(classes)
        raise InputError(f"format {shown(saved['format'])} is not a plan that this version reads: it reads {known}")
    return getattr(loadmaster, classes[kind])._read(saved)


def _result(source: object) -> Any:
    if isinstance(source, Result):
        return source
    if isinstance(source, Mapping):
        if _format(source) == "loadmaster.sweep":
            return loadmaster.Sweep.load(source)
        return (
            loadmaster.Calibration.from_dict(source) if _format(source) == "loadmaster.calibration" else _plan(source)
        )
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"there is no report of {shown(source)}: give a saved plan's path, or a result such as a TrainingPlan"
        )
    if (path := as_path(source, "result")).suffix.lower() in _TABLE_SUFFIXES:
        return loadmaster.Sweep.load(path)
    saved = _read(path, _INPUT_SUFFIXES, "A report is made from what -o saved, not from a planner's input")
    with naming(file_label(path)):
        return _result(saved)
