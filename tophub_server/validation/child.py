"""The program that a warm child runs: it hands each case to its engine."""

import importlib
import pickle
import traceback
from typing import Any, cast

import msgspec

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
        # NaN, which JSON lacks, becomes null.
        text = msgspec.json.encode(judge(engine, case), enc_hook=_as_python)
        channel.answer(msgspec.json.decode(text))


def _as_python(value: Any) -> Any:
    """TVM has a string of its own, and NumPy its numbers."""
    return "".join(value) if isinstance(value, str) else value.tolist()


def judge(engine: str, case: Case) -> Verdict:
    """An exception that escapes an engine says nothing of the record."""
    try:
        module = importlib.import_module(f"tophub_server.validation.engines.{engine}")
        return cast(Verdict, module.validate(case))
    except UnusableConfig as error:
        return Verdict("illegal", "static", str(error))
    except Exception as error:
        return Verdict("unsupported", None, _excuse(engine, error))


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


if __name__ == "__main__":
    main()
