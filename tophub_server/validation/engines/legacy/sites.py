"""Where a record runs, what is built for that, and what such a run is evidence of."""

import platform
import shlex
from dataclasses import dataclass

import msgspec

from tophub_server.core.targets import Target
from tophub_server.core.targets.devices import VTA_BUILD
from tophub_server.core.targets.gpu_limits import limits_of
from tophub_server.core.targets.parsing import render
from tophub_server.core.targets.processors import Processor
from tophub_server.core.verdicts import Evidence
from tophub_server.validation.case import Case, rpc_address
from tophub_server.validation.devices import GpuAtHand, setup_for
from tophub_server.validation.engines.legacy.interpreter import Interpreter
from tophub_server.validation.failures import Unsupported
from tophub_server.validation.triage import backend_of

DEFAULT_ARCH = "sm_70"
_VTA_SIMULATORS = ("sim", "tsim")


@dataclass(frozen=True, slots=True)
class RunSite:
    kind: str
    """TVM's name for the kind of device, or `emulator`."""
    target: str
    own_target: str
    """The record's target, for telling its faults from those of running it elsewhere."""
    evidence: Evidence
    device: str | None
    why: str
    """A clause for the verdict."""
    rpc: tuple[str, int] | None
    host: str | None = None


def site_for(case: Case, tvm: Interpreter) -> RunSite:
    rpc = rpc_address(case.options.rpc)
    backend = backend_of(case.signature.template, case.target)
    return {"cpu": _cpu, "cuda": _gpu, "vta": _vta}[backend](case, tvm, rpc)


def emulator_for(target: Target) -> RunSite:
    """A GPU record is lowered for its own target. Templates look at CUDA's architecture."""
    changes: dict[str, str | None] = dict.fromkeys([*target.retired, "host"])
    if target.kind == "cuda" and "arch" not in target.options:
        changes["arch"] = limits_of(target).arch or DEFAULT_ARCH
    text = target.edited(changes)
    return RunSite(
        "emulator", text, text, "emulated", None, "TVM's own kernels were emulated", None
    )


THIS_CPU = RunSite("cpu", "llvm", "llvm", "host", None, "", None)
"""Where the unscheduled form of a program runs, if the program itself runs elsewhere."""


def _cpu(case: Case, tvm: Interpreter, rpc: tuple[str, int] | None) -> RunSite:
    target = case.target
    if target.kind not in ("llvm", "c"):
        raise Unsupported("no_device", f"the legacy engine does not run {target.kind} targets")
    found = tvm.ask("processor", rpc=rpc, own_triple=target.options.get("mtriple"))
    setup = setup_for(target, msgspec.convert(found, Processor), case.options.device)
    # Templates look at `-keys` and `-model`, so those stay whatever the code is built for.
    kept = {"keys": ",".join(target.keys), "model": target.model}
    text = render("llvm", kept | dict(setup.options))
    return RunSite("cpu", text, _own(target), setup.evidence, setup.device, setup.why, rpc)


def _gpu(case: Case, tvm: Interpreter, rpc: tuple[str, int] | None) -> RunSite:
    target = case.target
    gpu = GpuAtHand(**tvm.ask("gpu", rpc=rpc, kind=target.kind))
    changes: dict[str, str | None] = dict.fromkeys([*target.retired, "host"])
    if target.kind == "cuda":
        changes["arch"] = gpu.arch
    processor = msgspec.convert(tvm.ask("processor", rpc=rpc, own_triple=None), Processor)
    is_known = rpc is None or processor.cpu is not None
    triple = shlex.quote(processor.triple)
    host = f"llvm -mtriple={triple}" if is_known else target.options.get("host", "llvm")
    name, text = gpu.name, target.edited(changes)
    return RunSite(target.kind, text, _own(target), "device", name, f"ran on {name}", rpc, host)


def _vta(case: Case, tvm: Interpreter, rpc: tuple[str, int] | None) -> RunSite:
    found = tvm.ask("vta")
    name = f"{found['board']}_{found['hardware']}"
    wanted = VTA_BUILD.search(case.target.model)
    if wanted is None or wanted[0] != found["hardware"]:
        raise Unsupported(
            "no_device",
            f"this VTA is configured as {name}, and the record is for {case.target.model}; "
            "point VTA_HW_PATH at that configuration",
        )
    simulated = found["board"] in _VTA_SIMULATORS
    if not simulated and rpc is None and platform.machine() == "x86_64":
        raise Unsupported(
            "no_device",
            f"this VTA is configured for the board {found['board']}; name it with --rpc",
        )
    # With the stored order of keys, `cpu` first, TVM would choose x86's code for VTA's.
    text = f"ext_dev -device=vta -keys=vta,cpu -model={name}"
    evidence: Evidence = "simulated" if simulated else "device"
    why = "ran on VTA's own simulator" if simulated else f"ran on the board {found['board']}"
    return RunSite("ext_dev", text, text, evidence, name, why, rpc, found["host"])


def _own(target: Target) -> str:
    return target.edited(dict.fromkeys(target.retired))
