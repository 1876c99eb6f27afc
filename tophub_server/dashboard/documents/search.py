"""Searching the records of one version, or of every package's newest."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from tophub_server.core.errors import BadInput, TooLarge
from tophub_server.core.findings import show_value
from tophub_server.core.verdicts import Outcome
from tophub_server.dashboard.documents import shapes
from tophub_server.dashboard.documents.library import CACHED_RECORDS, Library
from tophub_server.dashboard.documents.operators import choices, has_programs
from tophub_server.dashboard.documents.paging import Page
from tophub_server.dashboard.documents.records import record_summary
from tophub_server.dashboard.documents.survey import Facts, Survey
from tophub_server.dashboard.wording import traits
from tophub_server.store import contents
from tophub_server.store.versions import Version

VERDICTS = (*get_args(Outcome), "none")
KEYS = ("missed", "dead", "withdrawn")


@dataclass(frozen=True)
class Search:
    """The fields of a search. An empty one lets every record through."""

    package: str = ""
    version: str = ""
    q: str = ""
    """Words, each of which is part of the template's name or of the target."""
    operator: str = ""
    device: str = ""
    shape: str = ""
    dtype: str = ""
    verdict: str = ""
    keys: str = ""

    def __post_init__(self) -> None:
        for name, value, known in (("verdict", self.verdict, VERDICTS), ("keys", self.keys, KEYS)):
            if value and value not in known:
                raise BadInput(f"{name} is one of {', '.join(known)}, and not {value[:40]!r}")

    @property
    def needs_survey(self) -> bool:
        return bool(self.shape or self.dtype or self.keys in ("missed", "dead"))


def search_records(library: Library, search: Search, page_number: int) -> dict[str, Any]:
    """A shape that cannot be read finds nothing, and is explained in `errors`."""
    catalog, errors, absent = library.service.catalog.refresh(), {}, None
    try:
        wanted = shapes.patterns(search.shape)
    except BadInput as error:
        wanted, errors = [], {"shape": str(error)}
    numbers = [str(v.number) for v in catalog.versions(search.package)] if search.package else []
    if search.version not in ("", "newest", *numbers):  # It was chosen for another package.
        search, absent = replace(search, version=""), search.version
    if search.package and not search.version:
        versions = [catalog.newest(search.package) or catalog.versions(search.package)[-1]]
    elif search.package:
        versions = [catalog.version(search.package, search.version)]
    else:
        versions = catalog.matching("*")
    surveys = _surveys(library, versions) if search.needs_survey else [None] * len(versions)
    totals = filter(None, map(library.totals, versions))
    found = [
        (version, [] if errors else _lines(library, version, survey, search, wanted))
        for version, survey in zip(versions, surveys, strict=True)
    ]
    page = Page.of(sum(len(lines) for _, lines in found), page_number)
    return {
        "search": search,
        "errors": errors,
        "absent_version": absent if search.package else None,
        "records": _set_apart(_records(library, found, page)),
        "page": page,
        "pending": search.needs_survey and None in surveys,
        "choices": {
            **choices(
                [group for version in versions for group in library.operators.groups(version)]
            ),
            "packages": catalog.packages(),
            "versions": numbers[::-1],
            "dtypes": sorted({dtype for total in totals for dtype in total.dtypes}),
            "verdicts": VERDICTS,
        },
    }


def _surveys(library: Library, versions: Sequence[Version]) -> Sequence[Survey | None]:
    if len(versions) > 1 and sum(version.content.records for version in versions) > CACHED_RECORDS:
        raise TooLarge(
            f"a search by shape, dtype or key reads up to {CACHED_RECORDS:,} records; "
            "choose a package"
        )
    return [library.survey(version) for version in versions]


def _lines(
    library: Library,
    version: Version,
    survey: Survey | None,
    search: Search,
    wanted: Sequence[re.Pattern[str]],
) -> Sequence[int]:
    lines = _lines_of_groups(library, version, search)
    if search.verdict:
        ruled = {line: ruling.verdict for line, ruling in library.rulings(version).items()}
        lines = [line for line in lines if ruled.get(line, "none") == search.verdict]
    if search.keys == "withdrawn":
        withdrawn = library.service.downloads.withdrawn_lines(version)
        lines = [line for line in lines if line in withdrawn]
    if search.needs_survey:
        dtypes = shapes.dtypes(search.shape) | {search.dtype} - {""}
        facts = survey.facts if survey else {}
        return [n for n in lines if n in facts and _fits(facts[n], search.keys, wanted, dtypes)]
    return lines


def _lines_of_groups(library: Library, version: Version, search: Search) -> Sequence[int]:
    content, words = version.content, search.q.lower().split()
    groups = library.operators.groups(version)
    wanted = {
        group.key
        for group in groups
        if group.fits(search.operator, search.device)
        and all(word in f"{group.template} {group.target}".lower() for word in words)
    }
    if not wanted:
        return []
    if len(wanted) == len(groups) and content.records == content.last_line:
        return range(1, content.last_line + 1)
    if has_programs(version):
        key = library.operators.key(version)
        return [summary.line for summary in library.summaries(version) if key(summary) in wanted]
    with library.service.database.reading() as connection:
        return contents.lines_of(connection, content, wanted)


def _fits(facts: Facts, keys: str, wanted: Sequence[re.Pattern[str]], dtypes: set[str]) -> bool:
    return (
        all(shape.search(facts.shapes) for shape in wanted)
        and dtypes <= facts.dtypes
        and {"dead": facts.is_dead, "missed": facts.is_missed}.get(keys, True)
    )


def _set_apart(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Adds to rows that would look the same the fields in which they differ."""
    alike = defaultdict(list)
    for record in records:
        alike[record["template"], record["device"], *traits(record["signature"])].append(record)
    for rows in alike.values():
        fields = [row["signature"]["fields"] | {"target": row["target"]} for row in rows]
        for row, own in zip(rows, fields, strict=True):
            row["apart"] = {
                name: show_value(value)
                for name, value in own.items()
                if any(other.get(name) != value for other in fields)
            }
    return records


def _records(
    library: Library, found: Sequence[tuple[Version, Sequence[int]]], page: Page
) -> list[dict[str, Any]]:
    skip = page.offset
    records: list[dict[str, Any]] = []
    for version, lines in found:
        shown = lines[skip : skip + page.size - len(records)]
        skip = max(0, skip - len(lines))
        entries = library.service.indexes.at(version.content, shown)
        records += [record_summary(library, version, entries[n]) for n in shown]
    return records
