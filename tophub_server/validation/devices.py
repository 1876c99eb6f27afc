"""Whether a device at hand is the one that a target names, and so what to build for it."""

from dataclasses import dataclass
from typing import Literal

from tophub_server.core.targets import UNKNOWN_MODEL, Target
from tophub_server.core.targets.gpu_limits import plain_name
from tophub_server.core.targets.processors import Processor

LlvmOptions = tuple[tuple[str, str], ...]
"""Options of an `llvm` target."""

_CODE_OPTIONS = ("mtriple", "mcpu", "mattr", "mfloat-abi", "mabi")


@dataclass(frozen=True, slots=True)
class GpuAtHand:
    name: str
    version: str
    """The compute capability, such as `8.7`."""

    @property
    def arch(self) -> str:
        return "sm_" + self.version.replace(".", "")

    def is_device_of(self, target: Target, declared: str | None = None) -> bool:
        """Whether a target names this GPU, by its own name or by the operator's word for it."""
        if (
            target.kind == "cuda"
            and target.options.get("arch", self.arch).rstrip("af") != self.arch
        ):
            return False
        is_it = plain_name(target.model) in (UNKNOWN_MODEL, plain_name(self.name))
        return is_it or is_named(target, declared)


@dataclass(frozen=True, slots=True)
class CpuSetup:
    """How a target's code is built for a processor at hand, and what a run there shows."""

    evidence: Literal["device", "host"]
    options: LlvmOptions
    is_own_build: bool
    """Whether `options` give the code that the record's own target would."""
    device: str
    why: str
    """A clause for the verdict."""


def setup_for(target: Target, processor: Processor, declared: str | None = None) -> CpuSetup:
    """Choose the code to build. `declared` is the operator's word for what `processor` is."""
    name = processor.name
    own = tuple((dict(own_options(target)) | {"mtriple": processor.triple}).items())
    elsewhere = f"ran on {name}, so the times are not those of {_wanted(target)}"
    if not _runs_its_code(target, processor):
        native = {"mtriple": processor.triple} | ({"mcpu": processor.cpu} if processor.cpu else {})
        return CpuSetup("host", tuple(native.items()), False, name, elsewhere)
    if declared == target.model != UNKNOWN_MODEL:
        why = f"ran on {name}, declared to be the device {declared}"
    elif processor.cpu and target.options.get("mcpu") == processor.cpu:
        why = f"ran on {name}, the processor that its target names"
    elif target.model == UNKNOWN_MODEL and "mcpu" not in target.options:
        why = f"ran on {name}; its target names no particular processor"
    else:
        return CpuSetup("host", own, True, name, elsewhere)
    return CpuSetup("device", own, True, name, why)


def own_options(target: Target) -> LlvmOptions:
    return tuple((name, target.options[name]) for name in _CODE_OPTIONS if name in target.options)


def is_named(target: Target, declared: str | None) -> bool:
    """Whether the operator's word for a device is the target's `-model` or `-mcpu`."""
    return bool(declared) and declared in (target.model, target.options.get("mcpu"))


def has_architecture(target: Target, processor: Processor) -> bool:
    """Whether the target's triple, if it states one, is of the processor's family."""
    stated = Processor(target.options.get("mtriple", processor.triple))
    return stated.architecture == processor.architecture


def _runs_its_code(target: Target, processor: Processor) -> bool:
    options, is_arm = target.options, processor.architecture in ("arm", "aarch64")
    if not has_architecture(target, processor):
        return False
    if "arm_cpu" in target.keys and not (is_arm or options.keys() & {"mtriple", "mcpu"}):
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
