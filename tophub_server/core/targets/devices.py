"""The device that a measured time is true of, and how well a record suits the machine that asks."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from tophub_server.core.errors import BadInput
from tophub_server.core.targets.gpu_limits import CUDA_KINDS, known_limits, plain_name
from tophub_server.core.targets.parsing import UNKNOWN_MODEL, Target, parse_target
from tophub_server.core.targets.processors import Processor, processor_of
from tophub_server.core.targets.tags import TAGS

Fit = Literal["own", "alike", "foreign"]
FITS: tuple[Fit, ...] = ("own", "alike", "foreign")

_GPU_FAMILIES = {
    "mali": "mali",
    "bifrost": "mali",
    "valhall": "mali",
    "adreno": "adreno",
    "intel_graphics": "intel",
    "rocm": "amd",
    "metal": "apple",
    **dict.fromkeys(CUDA_KINDS, "nvidia"),
}
"""The family of a GPU, by a target's key or kind."""
_IMPLIED_FEATURES = re.compile(r"[+-](neon|fp-armv8|vfp.*|thumb2|sse2?)")
"""These features are part of the architecture, or show in its vectors."""
VTA_BUILD = re.compile(r"\d+x\d+_i\d+w\d+a\d+(_\d+){4}$")
_DEFAULT_VTA_BUILD = "1x16_i8w8a32_15_15_18_17"


@dataclass(frozen=True, slots=True)
class Device:
    """Costs are compared within one device, and never between two."""

    kind: str
    """TVM's kind of target, since a board's CPU and GPU have the same `-model`."""
    traits: tuple[str, ...]
    """The target's `-model` if it has one, or else all that it says of the hardware."""
    cores: int | None
    name: str = field(compare=False)
    """The name in lists and messages, such as `rk3399`, `znver3, 8 cores` or `aarch64-android`."""


def device_of(target: Target) -> Device:
    """Gives the same device for every spelling of a target, its tag among them."""
    return _device_of(target.text)


@lru_cache(maxsize=4096)
def _device_of(text: str) -> Device:
    """The cache goes by text, since equal targets may differ in host, which names an Apple GPU."""
    target = parse_target(text)
    processor = processor_of(target)
    traits: tuple[str, ...]
    if target.model != UNKNOWN_MODEL:
        spelled = plain_name(target.model) if "gpu" in target.keys else ""
        name, traits = target.model, (spelled or target.model.lower(),)
    elif processor:
        name, traits = _describe_cpu(target, processor)
    else:
        name, traits = _describe_accelerator(target)
    cores = processor.cores if processor else None
    if cores:
        name += f", {cores} core{'s' if cores > 1 else ''}"
    return Device(target.kind, traits, cores, name)


def fit(stored: Target, asked: Target) -> Fit:
    """How a record that was tuned for `stored` suits `asked`.

    It is `own` exactly when the two are one device. So a `-model` or a core count that only one of
    them names makes it `alike` at best. On a GPU, the caller must still check the launch limits.
    """
    if device_of(stored) == device_of(asked):
        return "own"
    return "alike" if _are_alike(stored, asked) else "foreign"


def remoteness(stored: Target, asked: Target) -> tuple[int, ...]:
    """Orders the devices that fit equally well: the more the targets share, the lower."""
    shared_key = next((n for n, key in enumerate(asked.keys) if key in stored.keys), 0)
    return (
        asked.model == UNKNOWN_MODEL or stored.model != asked.model,
        shared_key,
        stored.options.get("mcpu") != asked.options.get("mcpu"),
        # A GPU that is not named is taken to be a recent one.
        abs((_generation(asked) or 1000) - _generation(stored)),
        abs((device_of(stored).cores or 0) - (device_of(asked).cores or 0)),
    )


def _generation(target: Target) -> int:
    """The generation of an NVIDIA GPU, such as 75 for sm_75, or 0 if it is not known."""
    limits = known_limits(target)
    named = re.match(r"sm_(\d{2,3})", (limits and limits.arch) or target.options.get("arch", ""))
    return int(named[1]) if named else 0


@lru_cache(maxsize=1024)
def hardware_of(target: Target) -> str:
    """What decides whether two devices are alike, in words: `x86_64 AVX-512`, `mali GPU`."""
    if processor := processor_of(target):
        return f"{processor.architecture} {processor.vectors.name}"
    if "gpu" in target.keys:
        return f"{_gpu_family(target) or target.kind} GPU"
    if "vta" in target.keys:
        build = VTA_BUILD.search(target.model)
        return f"VTA {build[0] if build else _DEFAULT_VTA_BUILD}"
    return target.options.get("device", target.kind)


def _are_alike(one: Target, other: Target) -> bool:
    if hardware_of(one) == hardware_of(other):
        return True
    # Plain `opencl` or `vulkan` may be any vendor's GPU.
    is_open = not (_gpu_family(one) and _gpu_family(other))
    return one.kind == other.kind and "gpu" in one.keys and is_open


def _gpu_family(target: Target) -> str:
    for name in (*target.keys, target.kind):
        if name in _GPU_FAMILIES:
            return _GPU_FAMILIES[name]
    if limits := known_limits(target):
        return "nvidia" if limits.arch else "amd"
    return "amd" if target.model.startswith("gfx") else ""


def _describe_cpu(target: Target, processor: Processor) -> tuple[str, tuple[str, ...]]:
    """The name leaves out what the processor implies."""
    cpu, architecture, vectors = processor.cpu or "", processor.architecture, processor.vectors.name
    usual = processor_of(parse_target(json.dumps({"kind": "llvm", "mcpu": cpu[:100]})))
    words = [cpu or architecture]
    if cpu and usual and usual.architecture != architecture:
        words.append(architecture)
    if processor.system != "linux":
        words[-1] += f"-{processor.system}"
    if not cpu:
        features = {f for f in processor.signed_features if not _IMPLIED_FEATURES.fullmatch(f)}
        words += [",".join(sorted(features)), vectors * (architecture == "arm")]
    elif usual and usual.vectors.name != vectors:
        words.append(vectors)
    name = " ".join(filter(None, [*words, _unlisted_tag(target)]))
    return name if target.kind != "c" else f"{name} (C)", (name, vectors)


def _describe_accelerator(target: Target) -> tuple[str, tuple[str, ...]]:
    options = target.options
    family = next((key for key in target.keys if key in _GPU_FAMILIES), target.kind)
    named = options.get("arch") or options.get("mcpu") or options.get("device_name", "")
    # sm_90a is sm_90, with instructions that later GPUs need not have.
    processor = re.sub(r"^(sm_\d+)[a-z]$", r"\1", named) or _apple_chip(target)
    name = _unlisted_tag(target) or processor or options.get("device") or family
    return name, (name, hardware_of(target))


def _apple_chip(target: Target) -> str:
    """Apple's GPUs are told apart only by the processor that they are part of."""
    with suppress(BadInput):
        if target.kind == "metal" and "host" in target.options:
            return parse_target(target.options["host"]).options.get("mcpu", "")
    return ""


def _unlisted_tag(target: Target) -> str:
    """TVM drops a tag when it reads one, so a tag counts only if we cannot tell what it means."""
    tag = target.options.get("tag", "")
    return "" if tag in TAGS else tag
