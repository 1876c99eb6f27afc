import typer

from tophub_server.cli.common import ANSWER_IS_NO, ForTvm, Json, Source, Templates, print_json, say


def lint(
    source: Source, for_tvm: ForTvm = "0.19", templates: Templates = None, as_json: Json = False
) -> None:
    """Find the records that a TVM release would miss, skip or crash on."""
    from tophub_server.cli.grouped import print_grouped, tally
    from tophub_server.cli.linting import lint_source
    from tophub_server.core.findings import has_error
    from tophub_server.core.registry import parse_release
    from tophub_server.service.templates import load_registry

    release, registry = parse_release(for_tvm), load_registry(templates)
    count, findings = lint_source(source, registry, release)
    if as_json:
        print_json({"findings": [finding.to_json() for finding in findings]})
    else:
        print_grouped(findings)
        say(f"{source}: {count:,} records for TVM {release}; {tally(findings)}.")
    if has_error(findings):
        raise typer.Exit(ANSWER_IS_NO)
