"""Whether this machine is the device of a target. A time is true of that device alone."""

import shlex
from dataclasses import dataclass
from typing import Any

from tophub_server.core.errors import BadInput
from tophub_server.core.targets import UNKNOWN_MODEL, Target, parse_asked_target
from tophub_server.core.targets.cpus import cpu_of
from tophub_server.core.targets.devices import device_of
from tophub_server.core.targets.gpu_limits import plain_model
from tophub_server.execution.machine import core_count
from tophub_server.execution.protocol import CallFailed
from tophub_server.tuning.pool import TuningPool
from tophub_server.tuning.values import TuningOptions
from tophub_server.validation.case import rpc_address
from tophub_server.validation.processors import Processor, architecture, setup_for


class NotHere(Exception):
    """The message says which device is wanted, and what there is."""


@dataclass(frozen=True, slots=True)
class Placement:
    """How a target's code is built and run here."""

    kind: str
    threads: int
    rpc: tuple[str, int] | None
    host: str | None = None
    """The target of the code that launches a GPU's kernels."""


def placement_for(text: str, options: TuningOptions, pool: TuningPool) -> Placement:
    try:
        target = parse_asked_target(text)
    except BadInput as error:
        raise NotHere(str(error)) from None
    rpc = rpc_address(options.rpc)
    wanted = f"it is for {device_of(target).name}"
    if target.kind != "llvm" and "gpu" not in target.keys:
        raise NotHere(f"{wanted}, and only CPUs and GPUs are tuned")
    pool.start()
    triple = target.options.get("mtriple")
    try:
        found = pool.ask("describe", kind=target.kind, rpc=rpc, own_triple=triple)
    except CallFailed as failure:
        raise NotHere(f"{wanted}, and {failure}") from None
    is_here = (_is_this_cpu if target.kind == "llvm" else _is_this_gpu)(target, found, options)
    if not is_here:
        raise NotHere(f"{wanted}, and this is {found['name']}")
    if target.kind != "llvm":
        needs_host = rpc and "host" not in target.options
        host = f"llvm -mtriple={shlex.quote(found['triple'])}" if needs_host else None
        return Placement(target.kind, 1, rpc, host)
    cpu = cpu_of(target)
    threads = (cpu and cpu.cores) or options.threads or core_count()
    if options.threads not in (None, threads):
        raise NotHere(f"{wanted}, and this run is for {options.threads}")
    if rpc is None and threads > core_count():
        raise NotHere(f"it needs {threads} cores, and this process may use {core_count()}")
    return Placement("llvm", threads, rpc)


def _is_this_cpu(target: Target, found: dict[str, Any], options: TuningOptions) -> bool:
    triple, features = found["triple"], found.get("features")
    if options.device and options.device in (target.model, target.options.get("mcpu")):
        return architecture(target.options.get("mtriple", triple)) == architecture(triple)
    processor = Processor(found["name"], triple, found.get("cpu"), features and frozenset(features))
    return setup_for(target, processor).evidence == "device"


def _is_this_gpu(target: Target, found: dict[str, Any], options: TuningOptions) -> bool:
    arch = "sm_" + found["version"].replace(".", "")
    if target.kind == "cuda" and target.options.get("arch", arch).rstrip("af") != arch:
        return False
    if target.model in (UNKNOWN_MODEL, options.device):
        return True
    return plain_model(target.model) == plain_model(found["name"])
