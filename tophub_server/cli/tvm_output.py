"""Keeps what TVM's C++ prints out of a command's own output."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

from tophub_server.cli.output import note

_LOG_PREFIX = re.compile(r"^\[[\d:]+\] \S+ ")
_NO_NEWS = re.compile("Scope Saving|BlockBuilder destroyed|Fast mode segfaults")
"""The last is said of each index, all of which a library checks."""


@contextmanager
def tvm_warnings_once() -> Iterator[None]:
    """Hold back what TVM's C++ prints, which would tear the progress bar, and say each thing once.

    It repeats a warning for every operator, and writes an empty one for every constant it saves.
    """
    sys.stderr.flush()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as held,
        os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace") as real,
        redirect_stderr(real if sys.stderr is sys.__stderr__ else sys.stderr),
    ):
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 2)
            held.seek(0)
            for line in dict.fromkeys(_LOG_PREFIX.sub("", line).strip() for line in held):
                if line and not _NO_NEWS.search(line):
                    note(f"TVM: {line}")
