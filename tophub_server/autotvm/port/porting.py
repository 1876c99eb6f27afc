"""Chooses the AutoTVM record for a function, from a server or a file alike, and ports it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tophub_server.autotvm.port import templates
from tophub_server.autotvm.port.fusion import NotPortable
from tophub_server.core.functions.convolution import Recognised
from tophub_server.core.records import Config, Record
from tophub_server.core.records.keys import Key
from tophub_server.core.targets import Target, parse_target
from tophub_server.core.targets.devices import Fit, device_of, fit


@dataclass(frozen=True)
class Stored:
    config: Config
    place: str
    """Such as `llvm@v0.04 line 4`."""
    line: int
    fit: Fit
    device: str
    """The name of the device that it was tuned on."""

    @classmethod
    def of(cls, record: Record, place: str, asked: Target) -> "Stored":
        target = parse_target(record.target)
        return cls(record.config, place, record.line, fit(target, asked), device_of(target).name)


Find = Callable[[Sequence[Key]], Sequence[Stored | None]]
"""The record for each key on the target, if there is one."""


Offer = tuple[templates.Port, Stored]


@dataclass
class Attempt:
    schedule: Any = None
    source: Stored | None = None
    refusals: list[tuple[Stored, str]] = field(default_factory=list)
    """The records that were found and did not port, each with the reason."""


def offers(found: Recognised, target: Any, find: Find) -> list[Offer]:
    """The records of this convolution, in order of preference."""
    candidates = list(templates.candidates(found, [str(key) for key in target.keys]))
    answers = find([key for _, key in candidates]) if candidates else []
    pairs = zip(candidates, answers, strict=True)
    stored = [(template, answer) for (template, _), answer in pairs if answer]
    return sorted(stored, key=lambda offer: offer[1].fit == "foreign")


def attempt(module: Any, found: Recognised, target: Any, offered: Sequence[Offer]) -> Attempt:
    result = Attempt()
    for template, stored in offered:
        try:
            result.schedule = templates.port(module, found, template, stored.config, target)
        except NotPortable as reason:
            result.refusals.append((stored, f"{template.name} does not port: {reason}"))
        else:
            result.source = stored
            break
    return result
