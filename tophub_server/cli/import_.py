from typing import Annotated, Any

import typer

from tophub_server.cli.common import ANSWER_IS_NO, Json, print_json


def import_(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH_OR_URL...",
            help="Files named {package}_{version}.log, folders of them, or an exported archive.",
        ),
    ],
    message: Annotated[str, typer.Option(help="Shown with each version.")] = "",
    force: Annotated[bool, typer.Option("--force", help="Keep a file with broken lines.")] = False,
    as_json: Json = False,
) -> None:
    """Store files as named versions, byte for byte."""
    from tophub_server.cli.display import print_findings, print_table
    from tophub_server.cli.imports import import_all

    versions, refusals = import_all(paths, message, force)
    if as_json:
        print_json({"versions": versions, "refused": refusals})
    else:
        if versions:
            print_table(("Package", "Version", "Records", "Errors", ""), map(_row, versions))
        for refusal in refusals:
            print_findings(refusal["findings"], refusal["file"])
    if refusals:
        raise typer.Exit(ANSWER_IS_NO)


def _row(version: dict[str, Any]) -> tuple[object, ...]:
    errors = sum(finding["severity"] == "error" for finding in version["findings"])
    state = "imported" if version.get("new", True) else "already there"
    return version["package"], version["version"], version["records"], errors, state
