"""Printed text, for tests that look for words in it."""

import os
from unittest import mock


def in_full(result):
    """All that it has to say, on a terminal so wide that no line wraps."""
    with mock.patch.dict(os.environ, COLUMNS="10000"):
        return result.details() if hasattr(result, "details") else str(result)
