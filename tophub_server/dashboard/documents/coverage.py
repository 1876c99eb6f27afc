"""A version's operators against devices: what each device gets when it asks for its own."""

from typing import Annotated, Any

from fastapi import Query

from tophub_server.core.records.index import Entry
from tophub_server.core.targets import Target, parse_asked_target, parse_target
from tophub_server.core.targets.devices import device_of
from tophub_server.dashboard.documents.library import Library
from tophub_server.dashboard.documents.operators import choices, counts_by
from tophub_server.dashboard.documents.paging import Page
from tophub_server.dashboard.documents.survey import shown_signature
from tophub_server.dashboard.site import PageNumber, SiteLibrary
from tophub_server.store.versions import Version

OPERATORS_PER_PAGE = 25
DEVICES_SHOWN = 8


def coverage(
    library: SiteLibrary,
    package: str,
    number: Annotated[str, Query(alias="version")] = "",
    operator: str = "",
    target: str = "",
    page_number: PageNumber = 1,
) -> dict[str, Any]:
    """The columns are the device of `target`, if given, and those with the most records."""
    version = library.service.catalog.refresh().version(package, number or None)
    groups = library.operators.groups(version)
    spelled = {g.device: g.target for g in sorted(groups, key=lambda group: group.records)}
    asked = [parse_asked_target(target)] if target.strip() else []
    stored = [parse_target(spelled[name]) for name in counts_by(groups, "device")]
    columns: dict[str, Target] = {}
    for each in [*asked, *stored]:
        columns.setdefault(device_of(each).name, each)
    shown = dict(list(columns.items())[:DEVICES_SHOWN])

    wanted, key = {g.key for g in groups if g.fits(operator, "")}, library.operators.key(version)
    held = [s for s in library.summaries(version) if s.cost is not None and key(s) in wanted]
    lines = sorted({summary.signature: summary.line for summary in reversed(held)}.values())
    page = Page.of(len(lines), page_number, OPERATORS_PER_PAGE)
    entries = library.service.indexes.at(version.content, page.take(lines)).values()
    rows = [_row(library, version, entry, list(shown.values())) for entry in entries]
    return {
        "package": package,
        "version": str(version.number),
        "operator": operator,
        "target": target,
        "devices": [{"name": name, "target": each.text} for name, each in shown.items()],
        "device_count": len(columns),
        "operators": rows,
        "page": page,
        "choices": choices(groups),
    }


def _row(library: Library, version: Version, entry: Entry, targets: list[Target]) -> dict[str, Any]:
    cells = []
    for target in targets:
        answer = library.answer(version, entry, target, "device")
        found = answer.found and answer.found.entry
        cells.append(
            {
                "fit": answer.fit or "none",
                "line": found and found.record.line,
                "tuned_on": found and device_of(found.target).name,
            }
        )
    operator = library.operators.of(version, entry)
    signature = shown_signature(entry.record, library.service.registry).to_json()
    return {
        "template": operator.name,
        "family": operator.family,
        "signature": signature,
        "cells": cells,
    }
