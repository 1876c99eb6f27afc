"""Inputs for a Relax module, and a plain measure of how far two sets of outputs differ."""

import numpy as np

from tophub_server.compiler.check import inputs
from tophub_server.compiler.frontend.relax_module import RelaxModel


def seeded_inputs(module):
    return next(inputs.seeded(RelaxModel(module)))


def max_error(outputs, expected):
    """The largest difference, as a share of its output's largest value."""
    worst = 0.0
    for pair in zip(outputs, expected, strict=True):
        ours, theirs = (np.asarray(each, "float64") for each in pair)
        finite = np.isfinite(theirs)
        if ours.shape != theirs.shape or not np.isfinite(ours[finite]).all():
            return np.inf
        if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
            return np.inf
        difference = np.abs(ours[finite] - theirs[finite]).max(initial=0)
        worst = max(worst, float(difference / (np.abs(theirs[finite]).max(initial=0) or 1)))
    return worst
