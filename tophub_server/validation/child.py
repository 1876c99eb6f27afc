"""The program that a warm child runs: it hands each case to its engine."""

import importlib
import json
import pickle
import traceback
from typing import Any

from tophub_server.core.records import UnusableConfig
from tophub_server.core.verdicts import Verdict
from tophub_server.validation import stage
from tophub_server.validation.case import Case
from tophub_server.validation.legacy_child.channel import Channel, become_expendable, summary

_OPTIONAL_MODULES = ("tvm", "tvm_ffi", "nvidia")


def main() -> None:
    channel = Channel()
    become_expendable()
    stage.listeners.append(channel.running)
    for request in channel.requests():
        # Requests come from our own parent. Replies, which follow a stranger's kernel, are JSON.
        engine, case = pickle.loads(request)
        channel.answer(judge(engine, case))


def judge(engine: str, case: Case) -> Any:
    """The verdict, as JSON. An exception that escapes an engine says nothing of the record."""
    try:
        module = importlib.import_module(f"tophub_server.validation.engines.{engine}")
        return _as_json(module.validate(case))
    except UnusableConfig as error:
        return Verdict("illegal", "static", str(error)).to_json()
    except Exception as error:
        return Verdict("unsupported", None, _excuse(engine, error)).to_json()


def _excuse(engine: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in _OPTIONAL_MODULES:
        return f"{error.name} is not installed; run pip install 'tophub-server[validate]'"
    if isinstance(error, MemoryError):
        return "this machine has too little memory to run it"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"the {engine} engine failed, which says nothing about the record: "
        f"{summary(error)} (in {frame.name}, line {frame.lineno})"
    )


def _as_json(verdict: Verdict) -> Any:
    """NumPy's numbers become Python's, and NaN, which JSON lacks, becomes null."""
    text = json.dumps(verdict.to_json(), default=lambda value: value.tolist())
    return json.loads(text, parse_constant=lambda _: None)


if __name__ == "__main__":
    main()
