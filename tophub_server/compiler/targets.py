"""The target that a command line names, and whether this machine can run its code."""

import json
from typing import Any

import tvm
from tvm.target import codegen

from tophub_server.compiler import instructions, traces
from tophub_server.core.errors import BadInput
from tophub_server.core.targets.parsing import Target, parse_asked_target
from tophub_server.execution.machine import core_count

NATIVE = "native"

_LIST_OPTIONS = ("keys", "mattr", "libs")


def resolve(text: str = NATIVE, threads: int | None = None) -> Any:
    """`native` is this machine's processor, with all the cores that this process may use."""
    if text == NATIVE:
        options: dict[str, Any] = {"kind": "llvm", "mcpu": str(codegen.llvm_get_system_cpu())}
        # A virtual machine may hide some of what its processor has.
        if lacking := instructions.lacking_here(tvm.target.Target(options)):
            options["mattr"] = [f"-{name}" for name in lacking]
        return tvm.target.Target(options | {"num-cores": threads or core_count()})
    parsed = parse_asked_target(text)
    if parsed.kind == "llvm" and (processor := parsed.options.get("mcpu")):
        # TVM would print an error, and build for a generic processor.
        triple = parsed.options.get("mtriple") or str(codegen.llvm_get_system_triple())
        known = codegen.llvm_get_cpu_archlist(
            tvm.target.Target({"kind": "llvm", "mtriple": triple})
        )
        if processor not in map(str, known):
            raise BadInput(f"LLVM knows no processor {processor} for {triple}; try --target native")
    target = as_tvm_target(parsed)
    if threads and target.kind.name == "llvm":
        return tvm.target.Target({**target.export(), "num-cores": threads})
    return target


def device_here(target: Any) -> Any | None:
    """The device of this machine that runs the target's code, if it has one."""
    if target.kind.name != "llvm":
        device = tvm.device(target.get_target_device_type(), 0)
        return device if device.exist else None
    here = str(codegen.llvm_get_system_triple())
    if instructions.triple_of(target).partition("-")[0] != here.partition("-")[0]:
        return None
    return None if instructions.lacking_here(target) else tvm.cpu()


def as_tvm_target(target: Target) -> Any:
    """Today's TVM takes a target as a dictionary only."""
    if target.text.lstrip().startswith("{"):
        options = json.loads(target.text)
    else:
        written = {n: v for n, v in target.options.items() if n not in target.retired}
        options = {name: _typed(name, value) for name, value in written.items()}
        options |= {"kind": target.kind, "keys": list(target.keys)}
    try:
        return tvm.target.Target(options)
    except traces.TVM_ERRORS as error:
        raise BadInput(f"TVM {tvm.__version__} refuses the target: {traces.cause(error)}") from None


def _typed(name: str, value: str) -> Any:
    if name in _LIST_OPTIONS:
        return value.split(",")
    return int(value) if value.isdecimal() and name != "model" else value
