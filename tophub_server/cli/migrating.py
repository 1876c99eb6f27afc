"""What `migrate` and `pull --for-tvm` do with a MetaSchedule database."""

from collections.abc import Sequence
from pathlib import Path

from tophub_server.cli.findings import counted, print_grouped
from tophub_server.cli.output import say, write_whole
from tophub_server.core.errors import BadInput
from tophub_server.core.findings import Finding
from tophub_server.core.records.hashed import release_of
from tophub_server.core.registry import Release
from tophub_server.formats import meta_schedule
from tophub_server.formats.log import Log


def write_database(
    log: Log, release: Release, model: Path | None, shapes: Sequence[str], folder: Path
) -> tuple[int, list[Finding]]:
    """Gives the number of records that it wrote, and the findings."""
    if model is None:
        raise BadInput(
            "a MetaSchedule record is found by the hash of its function, which only TVM can work "
            "out; name the model that the records are for with --model"
        )
    if folder.is_file():
        raise BadInput(f"{folder} is a file; a MetaSchedule database is a folder")
    # TVM is an optional extra, which the other formats do without.
    import tvm

    from tophub_server.cli.tvm_output import tvm_warnings_once
    from tophub_server.compiler import frontend
    from tophub_server.compiler.frontend.shapes import parse_shapes
    from tophub_server.sources.migration import migrate

    if release_of(tvm.__version__) != release:
        raise BadInput(f"only TVM {release} knows its hashes, and this is TVM {tvm.__version__}")
    with tvm_warnings_once():
        migrated = migrate(log, frontend.load(model, parse_shapes(shapes)))
    folder.mkdir(parents=True, exist_ok=True)
    names = meta_schedule.WORKLOAD_FILE, meta_schedule.RECORD_FILE
    for name, content in zip(names, meta_schedule.split(migrated.stream), strict=True):
        write_whole(folder / name, [content])
    return len(migrated.written), migrated.findings


def show(written: int, findings: Sequence[Finding], release: Release, output: Path) -> None:
    print_grouped(findings)
    changed = sum(finding.code == "migrated" for finding in findings)
    lost = counted(sum(finding.severity == "error" for finding in findings), "line")
    records = counted(written, "record")
    say(f"Wrote {records} for TVM {release} to {output}: {changed:,} changed, {lost} left out.")
