"""Moved to `execution.devices`."""
