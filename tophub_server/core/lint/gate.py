"""The rules of the publish gate."""

from collections.abc import Iterable

from tophub_server.core.findings import Finding
from tophub_server.core.lint.linter import on_line
from tophub_server.core.lint.rules import Workload
from tophub_server.core.records import Record
from tophub_server.core.registry import DEFAULT_RELEASE, RELEASES, Registry
from tophub_server.core.registry.registry import has_template

_GRAPH_TUNER_TEMPLATES = ("conv2d_NCHWc.x86", "depthwise_conv2d_NCHWc.x86")
_MAX_LAYERS = 10_000


def unusable(record: Record, registry: Registry) -> list[Finding]:
    """Gives errors if no TVM release could use the record. Keys of older releases are welcome."""
    if record.traits.hashed:
        return []
    newest = Workload(record.key, registry, DEFAULT_RELEASE)
    if broken := newest.malformed() or newest.impossible():
        return [on_line(broken, record.line)]
    template = newest.reading.template
    if template is None:
        return []
    faults = []
    for release in reversed(RELEASES):
        if release.reads_format_01 and record.legacy_key is None:
            break
        if has_template(template, release):
            same = release == DEFAULT_RELEASE
            workload = newest if same else Workload(record.key, registry, release)
            fault = workload.config_finding(record.config)
            if fault is None or fault.severity != "error":
                return []
            faults.append(on_line(fault, record.line))
    return faults[:1]


def looks_like_graph_tuner(records: Iterable[Record]) -> bool:
    """Whether this log has one line for each layer of a network, as the graph tuner writes.

    It copies measured x86 convolutions, so layers of one shape repeat a measurement, timestamp
    and all, which a tuner never does. It stops reading as soon as the answer is no.
    """
    measurements = set()
    count = 0
    for count, record in enumerate(records, 1):
        if record.template not in _GRAPH_TUNER_TEMPLATES or record.failed or count > _MAX_LAYERS:
            return False
        measurements.add((record.key, record.config, record.timestamp))
    return len(measurements) < count
