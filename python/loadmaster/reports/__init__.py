"""A result as one HTML page."""

import os
from pathlib import Path

from loadmaster.inputs.reading import as_path, file_label
from loadmaster.inputs.writing import check_writable, write_whole
from loadmaster.records.errors import InputError


def report(result: object, path: str | os.PathLike[str] | None = None) -> str:
    """One self-contained HTML page, with the answer first and then the evidence.

    Args:
        result: Any result that can be saved, its `to_dict()`, or the path of its file.
        path: If given, the page is also written there, whole or not at all.
    """
    # Here, so that only a program that makes reports pays for loading the pages.
    from loadmaster.reports.loading import loaded
    from loadmaster.reports.pages import html_of

    if path is not None:
        check_report_path(as_path(path, "path"), result)
    html = html_of(loaded(result))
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
    except (OSError, ValueError, RuntimeError, TypeError):  # It is no file's name.
        return None
