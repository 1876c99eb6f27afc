"""The errors that a user can cause and mend. Their messages are shown as they are."""


class BadInput(ValueError):
    """A log line, target, workload, name or option that cannot be read."""


class TooLarge(BadInput):
    """Input past a stated limit."""
