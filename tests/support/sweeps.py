"""How far the long sweeps go."""

import os

FULL = bool(os.environ.get("TOPHUB_TEST_FULL"))
"""Every sweep runs, at its full size, and every command starts in a new interpreter."""


def sized(usual, *, full):
    return full if FULL else usual
