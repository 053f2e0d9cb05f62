"""Runs code in a Python of its own, for what cannot be tried inside the tests' process."""

import subprocess
import sys
import textwrap

import pytest

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX processes")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on memory")

# A shell starts a background job with SIGINT ignored, and every Python below it inherits that.
HEARING_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"

# NumPy's BLAS reserves address space for each core of the machine, which is none of ours.
_CAPPED = """
import os, resource
os.environ["OPENBLAS_NUM_THREADS"] = "1"
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
import numpy as np, loadmaster as lm
"""


def run(*parts):
    """What the code prints. It must end well, with nothing on standard error."""
    code = "\n".join(map(textwrap.dedent, parts))
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def assert_refused(expected, *, setup=""):
    """Each expression, with `lm` and `np` and under a cap of 2 GB, raises an InputError with the words beside it.

    `pytest -s` shows the processor time of the slowest.
    """
    code = f"""
        import time
        for call in {list(expected)!r}:
            started = time.process_time()
            try:
                eval(call)
                message = "accepted"
            except lm.InputError as error:
                message = error
            print(time.process_time() - started, message)
    """
    found = dict(zip(expected, (line.split(" ", 1) for line in run(_CAPPED, setup, code).splitlines()), strict=True))
    seconds, slowest = max((float(seconds), call) for call, (seconds, _) in found.items())
    print(f"\n{len(found)} refusals, the slowest in {seconds:.2f} s: {slowest}")
    assert {call: message for call, (_, message) in found.items() if expected[call] not in message} == {}
