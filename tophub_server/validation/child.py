"""What a validation child serves: it hands each case to its engine."""

import base64
import importlib
import pickle
from typing import Any

import msgspec

from tophub_server.core.records import UnusableConfig
from tophub_server.core.verdicts import Verdict
from tophub_server.validation.case import Case, refusals_as_verdicts

_OPTIONAL_MODULES = ("tvm", "tvm_ffi", "nvidia")


def judge(engine: str, case: str) -> Any:
    """The verdict as strict JSON, in which NaN is null."""
    verdict = _verdict(engine, pickle.loads(base64.b64decode(case)))
    return msgspec.json.decode(msgspec.json.encode(verdict, enc_hook=_as_python))


@refusals_as_verdicts
def _verdict(engine: str, case: Case) -> Verdict:
    try:
        module = importlib.import_module(f"tophub_server.validation.engines.{engine}")
        verdict: Verdict = module.validate(case)
    except UnusableConfig as error:
        return Verdict.of("unusable_config", "static", str(error))
    except ModuleNotFoundError as error:
        if error.name not in _OPTIONAL_MODULES:
            raise
        reason = f"{error.name} is not installed; run pip install 'tophub-server[validate]'"
        return Verdict.of("not_installed", None, reason, module=error.name)
    except MemoryError:
        return Verdict.of("out_of_memory", None, "this machine has too little memory to run it")
    return verdict


def _as_python(value: Any) -> Any:
    """TVM has a string of its own, and NumPy its numbers."""
    return "".join(value) if isinstance(value, str) else value.tolist()
