import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Annotated, Any

import typer

from tophub_server.cli import remote
from tophub_server.cli.display import print_table, progress_bar
from tophub_server.cli.options import Json
from tophub_server.cli.output import ANSWER_IS_NO, errors_name, note, print_json, say, write_whole
from tophub_server.client import Client, TopHubError, Unreachable
from tophub_server.core.build_tags import tag
from tophub_server.core.errors import BadInput
from tophub_server.execution.machine import core_count

_STATUSES = {"hit": "tuned", "ported": "ported", "suggested": "suggested", "miss": "unscheduled"}
_MOST_THREADS = 4096
_LOG_PREFIX = re.compile(r"^\[[\d:]+\] \S+ ")
_EMPTY_WARNING = re.compile("Scope Saving|BlockBuilder destroyed")


def build(
    model: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL",
            help="An ONNX file, or a Relax module from tvm.ir.save_json.",
            show_default=False,
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The library to write: a .so, or a .tar of objects."),
    ] = None,
    package: Annotated[
        list[str] | None,
        typer.Option(help="A package[@version] of tuned records; repeatable, and the first wins."),
    ] = None,
    target: Annotated[str, typer.Option(help="The target to compile for.")] = "native",
    threads: Annotated[
        int | None,
        typer.Option(min=1, max=_MOST_THREADS, help="The cores to use.  [default: all]"),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=1x64", help="Fix an input's open axes; repeatable."),
    ] = None,
    run: Annotated[
        bool,
        typer.Option("--run", help="Time it here, and compare it with the unscheduled build."),
    ] = False,
    as_json: Json = False,
) -> None:
    """A kernel without a tuned record gets a schedule from rules, so no server is needed. With
    --run, exits 1 if the output differs by more than rounding."""
    # TVM is an optional extra, which --help does without.
    from tophub_server.compiler import running, targets
    from tophub_server.compiler.build import build as build_model
    from tophub_server.compiler.frontend import loading

    shapes, tvm_target = loading.parse_shapes(shape or ()), targets.resolve(target, threads)
    device = targets.device_here(tvm_target) if run else None
    if run and device is None:
        raise BadInput(f"this machine cannot run code for {target}; build it without --run")
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise BadInput(f"{output} is a folder, or is in a folder that does not exist")
    if output and output.resolve() == model.resolve():
        raise BadInput(f"{output} is the model; name another file for the library")
    if run:
        running.use_threads(int(tvm_target.attrs.get("num-cores", 0)) or core_count())

    with _tvm_warnings_once(), progress_bar() as progress:
        task = progress.add_task(f"Reading {model.name}", total=None)
        module = loading.load(model, shapes)
        if run:
            with errors_name(model):
                running.check_size(module)
        chain = _sources(package or [])
        with _tvm_failure(model, "compile"):
            built = build_model(
                module,
                tvm_target,
                chain.sources,
                lambda stage: progress.update(task, description=stage),
            )
        chain.settle(built.plan)
        for finding in chain.findings:
            note(finding.message)
        measured = None
        if run:
            progress.update(task, description="Running, and checking the output")
            with _tvm_failure(model, "run"):
                measured = running.measure(module, built.executable, device)
        is_right = measured is None or measured.is_right
        if output and is_right:
            progress.update(task, description=f"Writing {output.name}")
            _export(built.executable, output)

    print_json(_document(built, measured)) if as_json else _show(built, measured)
    if not is_right:
        note("The output differs from the unscheduled build's, so no library was written.")
        raise typer.Exit(ANSWER_IS_NO)
    if output and not as_json:
        say(f"Wrote {output}.")


def _sources(packages: list[str]) -> Any:
    from tophub_server.sources.chain import SourceChain

    url, token = remote.address()
    try:
        Client(url, token, cache=False).packages()
    except Unreachable:
        note(f"No server answers at {url}; building on suggestions and on cached records.")
    except TopHubError as error:
        note(f"{error}; building on suggestions and on cached records.")
    return SourceChain(Client(url, token), packages)


@contextmanager
def _tvm_failure(path: Path, verb: str) -> Iterator[None]:
    from tophub_server.compiler import traces

    try:
        yield
    except BadInput:
        raise
    except traces.TVM_ERRORS as error:
        raise BadInput(f"{path}: TVM cannot {verb} it: {traces.cause(error)}") from None


def _export(executable: Any, output: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / ("model.tar" if output.suffix == ".tar" else "model.so")
        try:
            executable.export_library(str(library))
        except (RuntimeError, ValueError, AssertionError) as error:
            raise BadInput(
                f"{output} cannot be linked: {str(error).strip()[:300]}\nSet CXX to a C++ compiler "
                "for the target, or write a .tar, which TVM links where it loads it."
            ) from None
        with library.open("rb") as file:
            write_whole(output, iter(lambda: file.read(1 << 20), b""), mode=0o777)


@contextmanager
def _tvm_warnings_once() -> Iterator[None]:
    """Hold back what TVM's C++ prints, which would tear the progress bar, and say each thing once.

    It repeats a warning for every operator, and writes an empty one for every constant it saves.
    """
    sys.stderr.flush()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as held,
        os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace") as real,
        redirect_stderr(real if sys.stderr is sys.__stderr__ else sys.stderr),
    ):
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 2)
            held.seek(0)
            for line in dict.fromkeys(_LOG_PREFIX.sub("", line).strip() for line in held):
                if line and not _EMPTY_WARNING.search(line):
                    note(f"TVM: {line}")


def _document(built: Any, measured: Any) -> dict[str, Any]:
    kernels = [
        {
            "name": choice.kernel.name,
            "status": choice.offer.status,
            "source": choice.offer.source,
            "fit": choice.offer.fit,
            "calls": choice.kernel.calls,
            "reasons": [reason.message for reason in choice.reasons],
            "findings": [reason.to_json() for reason in choice.reasons],
        }
        | ({"time_s": measured.kernel_seconds.get(choice.kernel.name, 0.0)} if measured else {})
        for choice in built.plan
    ]
    if measured is None:
        return {"kernels": kernels}
    error = min(measured.max_error, 1e308)  # JSON has no infinity.
    return {"kernels": kernels, "time_s": measured.seconds, "max_error": error}


def _show(built: Any, measured: Any) -> None:
    kernels = _document(built, measured)["kernels"]
    headers = ["Kernel", "Calls", "Status", "Source", "Fit"]
    rows = [
        [each[name] for name in ("name", "calls", "status", "source", "fit")] for each in kernels
    ]
    if measured:
        total = sum(each["time_s"] for each in kernels) or 1
        for row, each in zip(rows, kernels, strict=True):
            row += [each["time_s"], f"{each['time_s'] / total:6.1%}"]
        rows.sort(key=lambda row: -row[-2])
        rows = [[*row[:-2], f"{row[-2] * 1e3:8.3f}", row[-1]] for row in rows]
        headers += ["ms", "Share"]
    print_table(headers, rows)
    for choice in built.plan:
        name = choice.kernel.name
        if choice.offer.status == "miss":
            say(f"{name} is built as it is: {'; '.join(each.message for each in choice.reasons)}")
        elif choice.warnings:
            say(f"{name}: {'; '.join(each.message for each in choice.warnings)}")
    say(tag((each["name"], each["status"]) for each in kernels))
    counts = Counter(each["status"] for each in kernels)
    summary = ", ".join(f"{counts[key]} {word}" for key, word in _STATUSES.items() if counts[key])
    say(f"\n{len(kernels)} kernel{'s' * (len(kernels) != 1)}: {summary or 'nothing to compute'}.")
    if foreign := sum(each["fit"] == "foreign" for each in kernels):
        say(f"{foreign} of the records are for another kind of processor, and may be slow here.")
    if measured:
        say(
            f"One run takes {measured.seconds * 1e3:.3g} ms. The largest error against the "
            f"unscheduled build is {measured.max_error:.1e} of the largest output."
        )
