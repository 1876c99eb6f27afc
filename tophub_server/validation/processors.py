"""Whether a processor is the kind that a record was tuned for, and so what to build for it."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from tophub_server.core.targets import UNKNOWN_MODEL, Target

LlvmOptions = tuple[tuple[str, str], ...]
"""Options of an `llvm` target."""

_CODE_OPTIONS = ("mtriple", "mcpu", "mattr", "mfloat-abi", "mabi")
_ARCHITECTURES = (("aarch64", "aarch64|arm64"), ("arm", "arm|thumb"), ("x86_64", "x86_64|amd64"))


@dataclass(frozen=True, slots=True)
class Processor:
    name: str
    """How a verdict names it."""
    triple: str
    cpu: str | None = None
    """LLVM's name for it, if that can be found out."""
    features: Collection[str] | None = None


@dataclass(frozen=True, slots=True)
class CpuSetup:
    evidence: Literal["device", "host"]
    options: LlvmOptions
    is_own_build: bool
    """Whether `options` give the code that the record's own target would."""
    device: str
    why: str
    """A clause for the verdict."""


def setup_for(target: Target, processor: Processor, device_model: str | None = None) -> CpuSetup:
    """Choose the code to build. `device_model` is the operator's word for what `processor` is."""
    name = processor.name
    own = tuple((dict(own_options(target)) | {"mtriple": processor.triple}).items())
    elsewhere = f"ran on {name}, so the times are not those of {_wanted(target)}"
    if not _runs_its_code(target, processor):
        native = {"mtriple": processor.triple} | ({"mcpu": processor.cpu} if processor.cpu else {})
        return CpuSetup("host", tuple(native.items()), False, name, elsewhere)
    if device_model == target.model != UNKNOWN_MODEL:
        why = f"ran on {name}, declared to be the device {device_model}"
    elif processor.cpu and target.options.get("mcpu") == processor.cpu:
        why = f"ran on {name}, the processor that its target names"
    elif target.model == UNKNOWN_MODEL and "mcpu" not in target.options:
        why = f"ran on {name}; its target names no particular processor"
    else:
        return CpuSetup("host", own, True, name, elsewhere)
    return CpuSetup("device", own, True, name, why)


def own_options(target: Target) -> LlvmOptions:
    return tuple((name, target.options[name]) for name in _CODE_OPTIONS if name in target.options)


def architecture(triple: str) -> str:
    name = triple.partition("-")[0]
    return next((family for family, starts in _ARCHITECTURES if re.match(starts, name)), name)


def _runs_its_code(target: Target, processor: Processor) -> bool:
    options, here = target.options, architecture(processor.triple)
    if "mtriple" in options:
        if architecture(options["mtriple"]) != here:
            return False
    elif "arm_cpu" in target.keys and "mcpu" not in options and here not in ("arm", "aarch64"):
        # Without a triple, TVM built for the machine that it ran on: here, an Arm board.
        return False
    if processor.cpu and options.get("mcpu", processor.cpu) != processor.cpu:
        return False
    needed = {name[1:] for name in options.get("mattr", "").split(",") if name.startswith("+")}
    return processor.features is None or needed.issubset(processor.features)


def _wanted(target: Target) -> str:
    if target.model != UNKNOWN_MODEL:
        return target.model
    names = (target.options.get(name) for name in ("mcpu", "mtriple"))
    return next((name for name in names if name), "its own device")
