"""Holds a whole library to a reference that shares no code with it, and finds what differs."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tophub_server.compiler import running, traces
from tophub_server.compiler.check import inputs as input_sets
from tophub_server.compiler.check.comparison import Difference, compare
from tophub_server.compiler.frontend.model import Arrays, InvalidInputs, Model, NoReference
from tophub_server.core.errors import BadInput

Evidence = Literal["host", "portable"]
"""What ran: the library itself, or the same schedules compiled for this processor."""

SEEDED = "seeded inputs"

_MOST_ELEMENTS = 1 << 30
_DISTURBED_RUNS = (2, 2, 4, 8)
"""How many more are made each time that a difference is still not explained."""


@dataclass(frozen=True)
class Checked:
    reference: str
    evidence: Evidence
    inputs: Sequence[str]
    """Where each set of inputs came from."""
    difference: Difference
    """That of the output which is wrong, or else of the one that is furthest off."""
    output: str
    is_tolerance_measured: bool
    finite_share: float
    """Of the output of which seeded inputs make the fewest finite numbers."""

    def to_json(self) -> dict[str, Any]:
        return {
            "reference": self.reference,
            "evidence": self.evidence,
            "max_error": min(self.difference.error, 1e308),  # JSON has no infinity.
            "tolerance": self.difference.tolerance,
            "tolerance_measured": self.is_tolerance_measured,
            "inputs": list(self.inputs),
            "output": self.output,
            "fault": self.difference.fault,
        }


class Check:
    """It runs the reference at once, so that a model without one is refused before it is built."""

    def __init__(self, model: Model, given: Mapping[str, Arrays]) -> None:
        """`given` has sets of inputs by where they came from. Without any, they are seeded."""
        _require_runnable(model)
        self.model, self._reference = model, model.reference()
        self.inputs = dict(given)
        try:
            self._expected = {name: self._run(name) for name in given} or self._seed()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._reference.close()

    def of(self, executable: Any, device: Any = None, evidence: Evidence = "host") -> Checked:
        worst: tuple[Difference, str] = Difference(), ""
        is_measured, finite_share = False, 1.0
        for name, values in self.inputs.items():
            expected = self._expected[name]
            try:
                ours = running.Run(executable, values, device, pools=False).outputs()
            except traces.TVM_ERRORS as error:
                worst = Difference(np.inf, 0.0, f"the library fails: {traces.cause(error)}"), ""
                break
            if name == SEEDED:
                # Values that the model was not made for may overflow in either order.
                ours = [_where_finite(*pair) for pair in zip(ours, expected, strict=False)]
                finite_share = _finite_share(expected)
            differences, measured = self._compare(ours, expected, values)
            is_measured |= measured
            names = [each.name for each in self.model.outputs]
            pairs = [worst, *zip(differences, [*names, *[""] * len(differences)], strict=False)]
            worst = max(pairs, key=lambda each: (bool(each[0].fault), each[0].error, bool(each[1])))
        facts = self._reference.name, evidence, [*self.inputs]
        return Checked(*facts, *worst, is_measured, finite_share)

    def _compare(
        self, ours: Arrays, expected: Arrays, values: Arrays
    ) -> tuple[list[Difference], bool]:
        """The tolerance is measured only if the usual one is not enough, since that takes time."""
        if len(ours) != len(expected):
            return [
                Difference(np.inf, 0.0, f"there are {len(ours)} outputs, and not {len(expected)}")
            ], False
        runs: list[Arrays] = []
        disturbed = self._reference.disturbed(values)
        for more in (*_DISTURBED_RUNS, 0):
            differences = [
                compare(x, y, [run[at] for run in runs], self._reference.quantises)
                for at, (x, y) in enumerate(zip(ours, expected, strict=True))
            ]
            if not any(each.fault for each in differences):
                break
            with suppress(InvalidInputs, NoReference):
                runs.extend(itertools.islice(disturbed, more))
        return differences, bool(runs)

    def _run(self, name: str) -> Arrays:
        try:
            return self._reference.run(self.inputs[name])
        except InvalidInputs as error:
            raise BadInput(f"{self._reference.name} cannot run it on {name}: {error}") from None

    def _seed(self) -> dict[str, Arrays]:
        """The first set that the reference runs, and of which it makes the most finite numbers."""
        best: tuple[float, Arrays, Arrays] | None = None
        cause = ""
        for values in input_sets.seeded(self.model):
            try:
                outputs = self._reference.run(values)
            except InvalidInputs as error:
                cause = cause or str(error)
                continue
            share = _finite_share(outputs)
            if best is None or share > best[0]:
                best = share, values, outputs
            if share == 1:
                break
        if best is None:
            raise NoReference(
                f"{self._reference.name} runs it on none of the seeded inputs ({cause}), "
                "so it needs real ones"
            )
        self.inputs = {SEEDED: best[1]}
        return {SEEDED: best[2]}


def _require_runnable(model: Model) -> None:
    if running.largest_tensor(model.module) > _MOST_ELEMENTS:
        raise NoReference(
            "a tensor has over 2³⁰ elements, 4 GiB in float32, which is too large to run"
        )
    for tensor in model.inputs:
        if not tensor.dtype or any(isinstance(extent, str) for extent in tensor.shape):
            raise NoReference(f"its input {tensor.name} is not a tensor of a fixed shape")


def _finite(array: Any) -> Any:
    return np.isfinite(array.astype("float64"))


def _finite_share(outputs: Arrays) -> float:
    return float(min((_finite(each).mean() for each in outputs if each.size), default=1))


def _where_finite(ours: Any, expected: Any) -> Any:
    is_alike = (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
    return np.where(_finite(expected) | _finite(ours), ours, expected) if is_alike else ours
