"""A result as one HTML page."""

import os
from pathlib import Path

from loadmaster.inputs.reading import file_label
from loadmaster.inputs.writing import check_writable, write_whole
from loadmaster.records.errors import InputError
from loadmaster.records.units import shown


def report(result: object, path: str | os.PathLike[str] | None = None) -> str:
    """One self-contained HTML page, with the answer first and then the evidence.

    Args:
        result: Any plan, a `Sweep`, a `Calibration` or `Predictions`; or the path of a saved one.
        path: If given, the page is also written there, whole or not at all.
    """
    # Here, so that only a program that makes reports pays for loading the pages.
    from loadmaster.reports.pages import html_of

    if path is not None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"path must be the name of a file, such as 'report.html', not {shown(path)}")
        check_report_path(Path(path), result)
    html = html_of(result)
    if path is not None:
        write_whole(path, html.encode())
    return html


def check_report_path(path: Path, *in_use: object) -> None:
    """Refuses a file that cannot be written, or that one of `in_use` names."""
    # This also keeps a report off the inputs that only another input names, such as shards and profiles.
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"cannot write {file_label(path)}: a report is a web page, so end its name in .html")
    check_writable(path)
    if any(isinstance(other, str | os.PathLike) and _target(other) == _target(path) for other in in_use):
        raise InputError(f"cannot write {file_label(path)}: it is an input or another output, so give another name")


def _target(path: str | os.PathLike[str]) -> str | None:
    try:
        return os.path.normcase(os.path.realpath(Path(path).expanduser()))
    except (OSError, ValueError, RuntimeError):  # It is no file's name.
        return None
