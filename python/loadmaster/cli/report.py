"""`loadmaster report`."""

import argparse
from pathlib import Path

from loadmaster.files import file_label
from loadmaster.reports import report

HELP = "Turn a saved result into one web page that works offline."
MEANT = {"--report": "-o"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a plan, a calibration or a sweep's table, as -o saved it")
    parser.add_argument("-o", "--output", required=True, metavar="PAGE.html", help="where to write the page")


def run(options: argparse.Namespace) -> str:
    report(options.file, options.output)
    return f"Wrote {file_label(Path(options.output))}."
