"""Writes docs/cli.md from the commands' own help. Run it as `python -m docs.cli`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main

from tophub_server.cli import app

SHARED = ("--json", "--templates")
HEAD = """\
# Command line

A SOURCE is a file, `package[@version]` or `package@draft:NAME`. The exit status is 0 if all is well, 1 if the answer is
no, and 2 if the command could not run.

Every command but `serve` and `worker` takes `--json`, and then prints one JSON document. `--templates FILE` declares
[your own templates](keys.md#your-own-templates). `tophub --version` prints the version, and `--install-completion` and
`--show-completion` set up the shell.
"""  # noqa: E501


def commands(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name in group.commands:
        command = group.get_command(typer.Context(group), name)
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def item(context: Any, parameter: Any) -> str:
    names, text = parameter.get_help_record(context)
    names = re.sub(r"<(?:list\[)?(\w+)(?: range)?\]?>", lambda kind: kind[1].upper(), names)
    return f"- `{names}` {' '.join(text.split())}".rstrip()


def section(name: str, command: Any) -> str:
    context = typer.Context(command)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    usage = " ".join([name, *map(placeholder, arguments)])
    options = [each for each in command.params if each not in arguments]
    lines = [f"- `{label(each)}` {each.help}" for each in arguments if each.help]
    lines += [item(context, each) for each in options if each.opts[0] not in SHARED]
    lines += ["- `--templates FILE`" for each in options if each.opts == ["--templates"]]
    return f"## `{usage}`\n\n{' '.join(command.help.split())}\n\n" + "\n".join(lines)


def label(argument: Any) -> str:
    return argument.metavar or argument.name.upper()


def placeholder(argument: Any) -> str:
    is_bare = argument.required or label(argument).startswith("[")
    return label(argument) if is_bare else f"[{label(argument)}]"


def reference() -> str:
    found = commands(typer.main.get_command(app), "tophub")
    return "\n".join([HEAD, *(section(name, command).rstrip() + "\n" for name, command in found)])


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(reference())
