"""Whether this machine is the device of a target. A time is true of that device alone."""

import shlex
from dataclasses import dataclass

import msgspec

from tophub_server.core.errors import BadInput
from tophub_server.core.targets import Target, parse_asked_target
from tophub_server.core.targets.devices import device_of
from tophub_server.core.targets.processors import Processor, processor_of
from tophub_server.execution.machine import core_count
from tophub_server.execution.protocol import CallFailed
from tophub_server.tuning.pool import TuningPool
from tophub_server.tuning.values import TuningOptions
from tophub_server.validation.case import rpc_address
from tophub_server.validation.devices import GpuAtHand, has_architecture, is_named, setup_for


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
    processor = msgspec.convert(found["cpu"], Processor)
    if target.kind != "llvm":
        gpu = GpuAtHand(**found["gpu"])
        if not gpu.is_device_of(target, options.device):
            raise NotHere(f"{wanted}, and this is {gpu.name}")
        needs_host = rpc and "host" not in target.options
        host = f"llvm -mtriple={shlex.quote(processor.triple)}" if needs_host else None
        return Placement(target.kind, 1, rpc, host)
    if not _is_this_cpu(target, processor, options.device):
        raise NotHere(f"{wanted}, and this is {processor.name}")
    stated = processor_of(target)
    threads = (stated and stated.cores) or options.threads or core_count()
    if options.threads not in (None, threads):
        raise NotHere(f"{wanted}, and this run is for {options.threads}")
    if rpc is None and threads > core_count():
        raise NotHere(f"it needs {threads} cores, and this process may use {core_count()}")
    return Placement("llvm", threads, rpc)


def _is_this_cpu(target: Target, processor: Processor, declared: str | None) -> bool:
    if is_named(target, declared):
        return has_architecture(target, processor)
    return setup_for(target, processor).evidence == "device"
