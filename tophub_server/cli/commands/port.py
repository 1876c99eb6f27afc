from collections import defaultdict
from pathlib import Path
from typing import Annotated, Literal, get_args

import typer

from tophub_server.cli.options import Json, Source
from tophub_server.cli.output import ANSWER_IS_NO, print_json, say
from tophub_server.cli.sources import open_source, readable_log
from tophub_server.core.errors import BadInput
from tophub_server.core.records.traits import traits_of
from tophub_server.formats.meta_schedule import database_files, write_database
from tophub_server.formats.text import read_document

_LINES_SHOWN = 5


Epilogue = Literal["none", "bias", "relu", "bias+relu"]


def port(
    source: Source,
    target: Annotated[str, typer.Option(help="The target to compile for.", show_default=False)],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A folder for the database.", show_default=False)
    ],
    model: Annotated[
        Path | None,
        typer.Option(help="Port just this Relax module's functions; from tvm.ir.save_json."),
    ] = None,
    fuse: Annotated[
        list[Epilogue] | None,
        typer.Option(help="What follows each convolution; repeatable.  [default: all four]"),
    ] = None,
    as_json: Json = False,
) -> None:
    if model and fuse:
        raise BadInput("--model says what is fused, so --fuse cannot be given with it")
    if output.is_file() or (output.is_dir() and database_files(output)):
        raise BadInput(f"{output} is a file or holds a database already; name a new folder")
    log = readable_log(open_source(source))
    if (traits := traits_of(log.format)).hashed:
        raise BadInput(f"{source} holds {traits.title} records; only AutoTVM's port")
    # TVM is an optional extra, which --help and the checks above do without.
    from tophub_server.autotvm.port.offline import port_log

    names = fuse or get_args(Epilogue)
    epilogues = [() if each == "none" else tuple(each.split("+")) for each in names]
    ported = port_log(log.records, target, epilogues, read_document(model) if model else None)
    if ported.functions:
        write_database(output, ported.stream)
    if as_json:
        records = [
            {"line": line, "ported": reason is None, "reason": reason, "fit": ported.fits.get(line)}
            for line, reason in ported.reasons.items()
        ]
        print_json({"functions": ported.functions, "records": records, "missed": ported.missed})
    else:
        _show(ported.reasons, ported.missed)
        if foreign := [line for line, fit in ported.fits.items() if fit == "foreign"]:
            say(
                f"{len(foreign):>6,} of those ported are foreign: tuned for another kind of "
                f"processor, they may be slower than a default ({_some(sorted(foreign))})"
            )
        written = f"Wrote {ported.functions:,} function{'s' * (ported.functions != 1)} to {output}."
        say(written if ported.functions else "Nothing ports.")
    if not ported.functions:
        raise typer.Exit(ANSWER_IS_NO)


def _some(lines: list[int]) -> str:
    return f"line {', '.join(map(str, lines[:_LINES_SHOWN]))}" + ", …" * (len(lines) > _LINES_SHOWN)


def _show(reasons: dict[int, str | None], missed: list[str]) -> None:
    by_reason = defaultdict(list)
    for line, reason in reasons.items():
        by_reason[reason].append(line)
    for reason, lines in by_reason.items():
        say(f"{len(lines):>6,} {f'not ported: {reason}' if reason else 'ported'} ({_some(lines)})")
    for name in missed:
        say(f"No record ports to the model's {name}.")
