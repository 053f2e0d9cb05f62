"""A result as one HTML page."""

import os
import re
from pathlib import Path

from loadmaster.errors import InputError
from loadmaster.files import as_path, file_label
from loadmaster.files.outputs import Kind, check_output, head
from loadmaster.files.writing import write_whole

_FOOTER = re.compile(rb"<footer>Made with loadmaster [^<]*</footer></main></body>\s*</html>\s*\Z")


def report(result: object, path: str | os.PathLike[str] | None = None) -> str:
    """One self-contained HTML page, with the answer first and then the evidence.

    Args:
        result: Any result that can be saved, its `to_dict()`, or the path of its file.
        path: If given, the page is also written there, whole or not at all. It replaces only an earlier report.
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
    """Refuses a file that cannot be written, that one of `in_use` names, or that is no earlier report."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"cannot write {file_label(path)}: a report is a web page, so end its name in .html")
    check_output(path, Kind("a report", _is_report), in_use)


def _is_report(path: Path) -> bool:
    return head(path).startswith(b"<!doctype html>") and bool(_FOOTER.search(path.read_bytes()))
