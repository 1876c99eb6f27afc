"""Ansor (`auto_scheduler`) logs, versions v0.1 to v0.6.

A line is `{"i": [task, state], "r": [costs, error_no, all_cost, timestamp], "v": "v0.6"}`. The task
starts with a workload key and a target; later versions append hardware parameters, a host target,
a layout option and input names. The state is `[stages, steps]`.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from tophub_server.core.errors import BadInput
from tophub_server.core.findings import Finding
from tophub_server.core.lint.rules import target_findings
from tophub_server.core.records import Config, Knob, Record
from tophub_server.core.records.keys import Key, checked_text, freeze
from tophub_server.core.records.traits import Traits
from tophub_server.core.registry import Release
from tophub_server.core.targets import parse_target
from tophub_server.core.targets.releases import target_for
from tophub_server.formats.base import LogFormat
from tophub_server.formats.json_lines import load

ANSOR = "ansor"
_TARGET, _HOST = 1, 3
"""Where the target and the host's target stand in a task."""
STEP_NAMES = {
    "AN": "annotate",
    "CA": "compute_at",
    "CHR": "cache_read",
    "CHW": "cache_write",
    "CI": "compute_inline",
    "CR": "compute_root",
    "FFSP": "follow_fused_split",
    "FSP": "follow_split",
    "FU": "fuse",
    "PR": "pragma",
    "RE": "reorder",
    "RF": "rfactor",
    "SA": "storage_align",
    "SP": "split",
}


class _Line(msgspec.Struct):
    i: tuple[list[Any], tuple[list[Any], list[list[Any]]]]
    r: tuple[tuple[float, ...], int, float, float]
    v: str


class _Task(msgspec.Struct):
    i: tuple[list[Any], msgspec.Raw]


_DECODER = msgspec.json.Decoder(_Line)
_TASK_DECODER = msgspec.json.Decoder(_Task)


def decode(text: bytes, line: int = 0) -> Record:
    try:
        parsed = _DECODER.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        load(text)  # Names the cause if this is not JSON at all.
        raise BadInput(f"not an Ansor record: {error}") from None
    task, (_, steps) = parsed.i
    if len(task) < 2 or not (isinstance(task[0], str) and isinstance(task[1], str)):
        raise BadInput("an Ansor task must start with a workload key and a target, both strings")
    costs, error_no, all_cost, timestamp = parsed.r
    if any(cost < 0 for cost in costs):
        raise BadInput("a cost is negative")
    if not 0 <= error_no < 2**31:
        raise BadInput(f"{error_no} is not an error number")
    return Record(
        target=checked_text(task[1]),
        key=key_of(task[0]),
        config=Config(tuple(_knob(number, step) for number, step in enumerate(steps))),
        costs=costs,
        error_no=error_no,
        all_cost=all_cost,
        timestamp=timestamp,
        format=ANSOR,
        line=line,
        text=text,
    )


class Ansor(LogFormat):
    name = ANSOR
    traits = Traits(
        "Ansor",
        hashed=True,
        shapes_in_key=True,
        is_mendable=True,
        comment_marks=(b"#", b" "),
        tuning="auto_scheduler.TaskScheduler(*auto_scheduler.extract_tasks(mod, params, target))"
        ".tune(auto_scheduler.TuningOptions(trials, measure_callbacks="
        '[auto_scheduler.RecordToFile("tuned.log")]), "sketch.random")',
        context="auto_scheduler.ApplyHistoryBest",
    )
    decode = staticmethod(decode)

    def detect(self, text: bytes) -> bool:
        with suppress(BadInput):
            match load(text):
                case {"i": [list(), *_]} | {"i": _, "v": str()}:
                    return True
        return False

    def to_json(self, record: Record) -> Any:
        """The log line, ready for `auto_scheduler.load_record_from_string` once dumped."""
        return msgspec.json.decode(record.text)

    def retargeted(self, record: Record, target: str) -> Record:
        return _with_targets(record, {_TARGET: target})

    def obstacles(self, record: Record, release: Release) -> Sequence[Finding]:
        host = _targets(record).get(_HOST)
        found = target_findings(host, release) if host else ()
        findings = [replace(f, message=f"in the host target: {f.message}") for f in found]
        if len(record.key) == 2 and str(record.key[1]).startswith("["):
            message = (
                "its workload key looks like a list and is not JSON, so TVM takes all of it for a "
                "name that no build asks for; look for a no-break space or a curly quote in it"
            )
            findings.append(Finding("malformed_signature", "warning", message))
        return findings

    def loadable(self, record: Record, release: Release) -> Record:
        if release.reads_format_01:
            raise BadInput(f"TVM {release} has no Ansor; name a release from 0.7 on")
        stored = _targets(record)
        mended = {place: target_for(parse_target(text), release) for place, text in stored.items()}
        return record if mended == stored else _with_targets(record, mended)


def _with_targets(record: Record, targets: dict[int, str]) -> Record:
    document = load(record.text)
    for place, target in targets.items():
        document["i"][0][place] = target
    return decode(json.dumps(document).encode(), record.line)


def _targets(record: Record) -> dict[int, str]:
    """The task's targets by their place, if they can be read. TVM parses the host's too."""
    task, targets = _TASK_DECODER.decode(record.text).i[0], {}
    for place in (_TARGET, _HOST):
        if place < len(task) and isinstance(task[place], str):
            with suppress(BadInput):
                targets[place] = parse_target(task[place]).text
    return targets


def key_of(workload_key: str) -> Key:
    try:
        parts = msgspec.json.decode(workload_key)
    except (msgspec.DecodeError, RecursionError):
        parts = None
    if not (isinstance(parts, list) and parts):
        # TVM takes any other string for a name without arguments.
        parts = [workload_key]
    key: Key = freeze([ANSOR, *parts])
    return key


def _knob(number: int, step: list[Any]) -> Knob:
    if not step or not isinstance(step[0], str):
        raise BadInput(f"step {number} does not start with the name of a transformation")
    # Forks of TVM add steps of their own, so an unknown one is kept under its abbreviation.
    name = STEP_NAMES.get(step[0]) or checked_text(step[0])
    return Knob(f"step {number} {name}", "ot", freeze(step[1:]))
