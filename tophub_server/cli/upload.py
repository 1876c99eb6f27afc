from pathlib import Path
from typing import Annotated

import typer

from tophub_server.cli.common import ANSWER_IS_NO, Json, note, print_json, say


def upload(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Tuning logs of one format.")
    ],
    package: Annotated[str, typer.Option("--package", "-p", help="Made if it is new.")],
    message: Annotated[str, typer.Option("--message", "-m", help="Shown with the version.")] = "",
    model: Annotated[
        str | None, typer.Option(help="The device, for records that name none.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Keep nothing of the newest version.")
    ] = False,
    validate: Annotated[
        bool, typer.Option("--validate", help="Publish only what runs correctly.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Publish despite errors.")] = False,
    as_json: Json = False,
) -> None:
    """Publish the best trials of tuning logs as a package's next version."""
    from tophub_server.cli import remote
    from tophub_server.cli.bundle import Bundle
    from tophub_server.cli.display import print_findings, progress_bar
    from tophub_server.cli.imports import REFUSALS
    from tophub_server.client import ServerError
    from tophub_server.core.versions import checked_package

    checked_package(package)
    refusal = None
    with Bundle(files) as bundle, progress_bar() as progress:
        task = progress.add_task("Uploading", total=bundle.size)
        try:
            answer = remote.client().upload(
                package,
                progress.wrap_file(bundle.body, task_id=task),
                message=message,
                model=model,
                replace=replace,
                validate=validate,
                force=force,
            )
        except ServerError as error:
            if error.status not in REFUSALS:
                raise
            answer, refusal = error.problem, error
    answer["findings"] = bundle.located(answer.get("findings", []))
    if as_json:
        print_json(answer)
    else:
        print_findings(answer["findings"])
    if refusal:
        note(f"tophub: refused: {refusal}")
        raise typer.Exit(ANSWER_IS_NO)
    if not as_json:
        outcome = "Published" if answer["new"] else "Nothing in the log improves on"
        say(f"{outcome} {package}@{answer['version']}, with {answer['records']:,} records.")
