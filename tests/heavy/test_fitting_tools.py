"""The tables of errors in the manual are what its commands print."""

import re
import shlex
import subprocess
import sys

import manual
import pytest


@pytest.mark.usefixtures("shared")
@pytest.mark.parametrize("page", ["docs/accuracy.md", "docs/training/calibration.md"])
def test_the_manual_has_every_table_that_a_command_prints(page):
    commands = [[sys.executable, *shlex.split(command)[1:]] for command in manual.left_to(__file__, page)]
    assert commands
    for command in commands:
        tables = re.findall(r"(?:^\|.*\n)+", subprocess.check_output(command, cwd=manual.ROOT, text=True), re.MULTILINE)
        assert tables
        assert [table for table in tables if table not in manual.read(page)] == []
