import re
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tophub_server.cli import remote
from tophub_server.cli.display import print_table
from tophub_server.cli.findings import print_findings
from tophub_server.cli.options import Json, Templates
from tophub_server.cli.output import ANSWER_IS_NO, note, print_json, say
from tophub_server.cli.sources import StoredSource, open_source, readable_log
from tophub_server.core.diff import KINDS, diff_records
from tophub_server.core.errors import BadInput
from tophub_server.core.findings import FieldDifference, show_value
from tophub_server.core.records.keys import freeze, is_tensor
from tophub_server.core.registry import Registry
from tophub_server.core.versions import parse_source
from tophub_server.service.templates import load_registry

SHOWN = 50


def diff(
    old: Annotated[str, typer.Argument(metavar="SOURCE", help="The older file or version.")],
    new: Annotated[str, typer.Argument(metavar="SOURCE", help="The newer one.")],
    show_all: Annotated[
        bool, typer.Option("--all", help=f"List more than the first {SHOWN} entries.")
    ] = False,
    fail_on: Annotated[
        str,
        typer.Option(
            metavar="LIST",
            help="Exit 1 if any of these holds, as in lost,slower:10%. There are lost, broken, "
            "added, removed, changed, rekeyed, slower[:N%] and faster[:N%].",
        ),
    ] = "",
    templates: Templates = None,
    as_json: Json = False,
) -> None:
    conditions = {text: _condition(text) for text in map(str.strip, fail_on.split(",")) if text}
    document = _compare(old, new, load_registry(templates))
    if as_json:
        print_json(document)
    else:
        _show(document, None if show_all else SHOWN)
    counts = {text: sum(map(holds, document["entries"])) for text, holds in conditions.items()}
    if failed := [f"{text} ({count:,})" for text, count in counts.items() if count]:
        note(f"tophub: the diff fails on {', '.join(failed)}")
        raise typer.Exit(ANSWER_IS_NO)


def _condition(text: str) -> Callable[[dict[str, Any]], bool]:
    """Reads a `--fail-on` condition as a test of one entry of a diff."""
    if text in KINDS:
        return lambda entry: entry["kind"] == text
    if text in ("lost", "broken"):
        return lambda entry: bool(entry["lost" if text == "lost" else "findings"])
    pace = re.fullmatch(r"(slower|faster)(?::([0-9]{1,9}(?:\.[0-9]+)?)%?)?", text)
    if pace is None:
        raise BadInput(f"--fail-on has no condition {text[:40]!r}; write it like lost,slower:10%")
    power, bound = 1 if pace[1] == "slower" else -1, 1 + float(pace[2] or 0) / 100
    return lambda entry: round((entry["cost_ratio"] or 1) ** power, 12) > round(bound, 12)


def _compare(old: str, new: str, registry: Registry) -> dict[str, Any]:
    """The server compares two versions of one package; anything else is compared here."""
    sources = [open_source(text, registry) for text in (old, new)]
    if all(isinstance(source, StoredSource) for source in sources):
        (package, before), (other, after) = parse_source(old), parse_source(new)
        if package == other:
            return remote.client().diff(package, str(before or "newest"), str(after or "newest"))
    before_log, after_log = map(readable_log, sources)
    return diff_records(before_log.records, after_log.records, registry).to_json(registry)


def _show(document: dict[str, Any], limit: int | None) -> None:
    entries = document["entries"]
    say(", ".join(f"{count:,} {kind}" for kind, count in document["summary"].items()))
    if document["lost_keys"]:
        say(f"Keys that a compiler used to hit and now misses: {document['lost_keys']:,}")
    if entries:
        print_table(("Kind", "Line", "Operator", "Device", "Change"), map(_row, entries[:limit]))
    if limit and len(entries) > limit:
        say(f"… and {len(entries) - limit:,} more; --all lists them")
    print_findings([finding for entry in entries for finding in entry["findings"]])


def _row(entry: dict[str, Any]) -> tuple[str, ...]:
    sides = [side for side in (entry["from"], entry["to"]) if side]
    tensors = [v for v in map(freeze, entry["signature"]["fields"].values()) if is_tensor(v)]
    changes = [str(FieldDifference(**field)) for field in (*entry["fields"], *entry["knobs"])]
    if entry["kind"] != "rekeyed":
        ratio = f" ({entry['cost_ratio']:.2f}×)" if entry["cost_ratio"] else ""
        changes.insert(0, " → ".join(f"{side['cost'] * 1e3:.4g} ms" for side in sides) + ratio)
    return (
        entry["kind"] + (", key lost" if entry["lost"] else ""),
        " → ".join(dict.fromkeys(str(side["line"]) for side in sides)),
        " ".join([entry["template"], *map(show_value, tensors[:2])]),
        entry["device"],
        "; ".join(changes),
    )
