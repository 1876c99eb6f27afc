"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Source = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A file, or package[@version].", show_default=False)
]
ForTvm = Annotated[str, typer.Option(metavar="X.Y", help="The TVM release that will read it.")]
Templates = Annotated[
    Path | None,
    typer.Option(envvar="TOPHUB_TEMPLATES", help="A TOML file that declares your own templates."),
]


Package = Annotated[str, typer.Argument(metavar="PACKAGE", show_default=False)]

Rpc = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Run on this TVM RPC server.")]
