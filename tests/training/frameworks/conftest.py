import os

import pytest


@pytest.fixture
def with_torchrun(tmp_path):
    """A search path whose `torchrun` only prints its arguments, one on each line."""
    tools = tmp_path / "tools"
    tools.mkdir()
    (tools / "torchrun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tools / "torchrun").chmod(0o755)
    return f"{tools}{os.pathsep}{os.defpath}"
