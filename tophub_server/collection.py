"""Python's collector of cycles, in a process that reads logs."""

import gc


def collect_rarely() -> None:
    """Records are many small objects and no cycle. Searching them for one costs a fifth more."""
    gc.set_threshold(200_000)
